"""ELAN's .eaf files."""

import graphlib
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from dass.data.annotations import Annotation, choose_tracks
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.data.readers.documents import expecting, finite, load_xml
from dass.data.spans import Span
from dass.errors import DassError

_EVEN_NOTE = "ELAN's subdivisions that have no times of their own share their parent's evenly."


def read_elan(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    root = load_xml(path, "ELAN file")
    with expecting(path, "ELAN file"):
        if root.tag != "ANNOTATION_DOCUMENT":
            raise ValueError("it is XML of another kind")
        for header in root.iterfind("HEADER"):
            if (units := header.get("TIME_UNITS", "milliseconds")) != "milliseconds":
                raise DassError(f"{path}: its times are in {units[:40]!r}, not milliseconds")
        # ELAN's times count from the media's time origin, but features start at the first frame.
        media = root.findall("HEADER/MEDIA_DESCRIPTOR")[:1]
        origin = sum(finite(each.get("TIME_ORIGIN", 0)) for each in media)
        tiers = {tier.attrib["TIER_ID"]: tier for tier in root.iterfind("TIER")}
        times, shared_out = _annotation_times(root, tiers)
        tracks: dict[str, list[Span]] = {}
        for name, tier in tiers.items():
            tracks[name] = []
            for number, each in enumerate(tier.iterfind("ANNOTATION/*"), start=1):
                # Where each behaviour has its own tier, annotations often have no text.
                label = clean_name(each.findtext("ANNOTATION_VALUE", "")) or clean_name(name)
                start, end = times.get(each.attrib["ANNOTATION_ID"], (-origin - 1, -origin - 1))
                where = f"tier {name!r}, annotation {number}"
                tracks[name].append(
                    Span(label, (start + origin) / 1000, (end + origin) / 1000, where)
                )
    # `dass predict` writes these two tiers, or one for each class that may overlap.
    is_ours = root.get("AUTHOR") == "dass"
    if set(tracks) == {"label", "confidence"} and (is_ours or not options.tracks):
        options = ReadOptions(tracks=["label"])
    elif is_ours and not options.tracks:
        options = ReadOptions(tracks=list(tracks))
    spans = choose_tracks(path, tracks, options, "tier")
    for span in spans:
        if span.end < 0:
            raise DassError(f"{path}, {span.where}: is not aligned to a time")
    read = set(spans)
    is_even = any(span in read for name in shared_out for span in tracks.get(name, [])[:1])
    return {"": Annotation(path, spans, SECONDS, notes=[_EVEN_NOTE] * is_even)}


def _annotation_times(
    root: Element, tiers: dict[str, Element]
) -> tuple[dict[str, tuple[float, float]], set[str]]:
    """Returns the start and end of each annotation that has them, by its id.

    Also returns the tiers in which time was shared out evenly, as ELAN shows it.
    """
    slots = {
        slot.attrib["TIME_SLOT_ID"]: finite(slot.attrib["TIME_VALUE"])
        for slot in root.iterfind("TIME_ORDER/TIME_SLOT")
        if slot.get("TIME_VALUE")
    }
    times: dict[str, tuple[float, float]] = {}
    shared_out = set()
    parents = {
        name: [tier.get("PARENT_REF", "")] * ("PARENT_REF" in tier.attrib)
        for name, tier in tiers.items()
    }
    for name in graphlib.TopologicalSorter(parents).static_order():
        if name not in tiers:
            continue
        aligned = {
            each.attrib["ANNOTATION_ID"]: (
                each.attrib["TIME_SLOT_REF1"],
                each.attrib["TIME_SLOT_REF2"],
            )
            for each in tiers[name].iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
        }
        following = dict(aligned.values())
        for first in [slot for slot in following if slot in slots]:
            chain = [following.pop(first)]
            while chain[-1] not in slots and chain[-1] in following:
                chain.append(following.pop(chain[-1]))
            if len(chain) > 1 and chain[-1] in slots:
                shared_out.add(name)
                step = (slots[chain[-1]] - slots[first]) / len(chain)
                slots |= {slot: slots[first] + n * step for n, slot in enumerate(chain[:-1], 1)}
        times |= {
            k: (slots[a], slots[b]) for k, (a, b) in aligned.items() if a in slots and b in slots
        }

        # A symbolic annotation has its parent's time, or a share of it, after its previous one.
        children: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for each in tiers[name].iterfind("ANNOTATION/REF_ANNOTATION"):
            link = each.get("PREVIOUS_ANNOTATION", ""), each.attrib["ANNOTATION_ID"]
            children[each.attrib["ANNOTATION_REF"]].append(link)
        for parent in children.keys() & times.keys():
            links, order = dict(children[parent]), [""]
            while order[-1] in links:
                order.append(links.pop(order[-1]))
            count = len(children[parent])
            order = order[1:] if len(order) > count else [key for _, key in children[parent]]
            start, end = times[parent]
            step = (end - start) / count
            times |= {
                key: (start + n * step, start + (n + 1) * step) for n, key in enumerate(order)
            }
            shared_out |= {name} if count > 1 else set()
    return times, shared_out
