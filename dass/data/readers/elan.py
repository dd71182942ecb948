"""ELAN's .eaf files."""

from pathlib import Path

from dass.data.annotations import Annotation, Span, choose_tracks
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.errors import DassError
from dass.files import check_text_size


def read_elan(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    import pympi

    check_text_size(path)
    try:
        document = pympi.Elan.Eaf(path, suppress_version_warning=True)
        tiers = {name: document.get_annotation_data_for_tier(name) for name in document.tiers}
    except Exception as error:
        # pympi raises plain Exception, and KeyError for whatever is missing.
        raise DassError(f"{path}: not a complete ELAN file") from error
    if document.header.get("TIME_UNITS", "milliseconds") != "milliseconds":
        raise DassError(
            f"{path}: its times are in {document.header['TIME_UNITS']}, not milliseconds"
        )

    # Where each behaviour has its own tier, annotations often have no text: use the tier's name.
    tracks = {
        name: [
            Span(
                clean_name(text or "") or clean_name(name),
                start,
                end,
                f"tier {name!r}, annotation {n}",
            )
            for n, (start, end, text, *_) in enumerate(annotations, start=1)
        ]
        for name, annotations in tiers.items()
    }
    # ELAN's times count from the media's time origin, but features start at the first frame.
    origin = sum(int(media.get("TIME_ORIGIN", 0)) for media in document.media_descriptors[:1])
    spans = []
    for span in choose_tracks(path, tracks, options, "tier"):
        if span.start is None or span.end is None:
            raise DassError(f"{path}, {span.where}: is not aligned to a time")
        spans.append(
            span._replace(start=(span.start + origin) / 1000, end=(span.end + origin) / 1000)
        )
    return {"": Annotation(path, spans, SECONDS)}
