"""Labels in JSON: what `dass predict` writes, and the files of Label Studio, VIA and BORIS."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dass.data.annotations import Annotation, choose_tracks
from dass.data.classes import clean_name
from dass.data.limits import MAX_FRAMES
from dass.data.options import FRAMES, ReadOptions
from dass.data.readers import boris, via
from dass.data.readers.documents import expecting, finite, load_json
from dass.data.spans import Span
from dass.errors import DassError


def read_json_labels(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    content = load_json(path)
    keys = set(content) if isinstance(content, dict) else set()
    if {"segments", "frames"} <= keys:
        with expecting(path, "prediction"):
            return {"": _prediction(path, content)}
    if {"observations", "behaviors_conf"} <= keys:
        return boris.read_project(path, content, options)
    if {"metadata", "attribute", "view"} <= keys:
        return via.read_project(path, content, options)
    tasks = content if isinstance(content, list) else [content]
    with expecting(path, "Label Studio export"):
        if found := _label_studio(path, [t for t in tasks if isinstance(t, dict)], options):
            return found
    raise DassError(
        f"{path}: holds no labels of a known kind; JSON is read from dass predict, BORIS, VIA "
        "and Label Studio's timeline"
    )


def _prediction(path: Path, content: dict[str, Any]) -> Annotation:
    frames, fps = int(finite(content["frames"])), finite(content.get("fps") or 0)
    if not 0 < frames <= MAX_FRAMES or fps < 0:
        raise DassError(f"{path}: must have 1 to {MAX_FRAMES:,} frames, at a positive rate")
    spans, earliest = [], 0
    for number, segment in enumerate(content["segments"], start=1):
        start, end = finite(segment["start_frame"]), finite(segment["end_frame"])
        label = "" if segment["label"] is None else clean_name(str(segment["label"]))
        if not label or start % 1 or end % 1 or not earliest <= start < end <= frames:
            raise DassError(
                f"{path}, segment {number}: needs a label, and whole frames that start no "
                f"earlier than the last segment's and end by frame {frames}"
            )
        spans.append(Span(label, earliest := int(start), int(end), f"segment {number}"))
    seconds = frames / fps if fps else None
    return Annotation(path, spans, FRAMES, frames, fps or None, seconds, exact=True)


def _label_studio(
    path: Path, tasks: list[dict[str, Any]], options: ReadOptions
) -> dict[str, Annotation]:
    """Reads the full export or the minimal one. A task that nobody has annotated is left out."""
    videos: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for number, task in enumerate(tasks, start=1):
        data = task.get("data", task)
        texts = [data[k] for k in ("video", "video_url", *data) if isinstance(data.get(k), str)]
        name = re.sub(r"^.*[/\\=]", "", unquote(re.sub(r"\?(?!d=).*", "", "".join(texts[:1]))))
        # Label Studio puts eight digits before the name of a file that is uploaded.
        name = re.sub(r"^[0-9a-f]{8}-", "", name) if "upload/" in "".join(texts[:1]) else name
        done = [each for each in task.get("annotations", []) if not each.get("was_cancelled")]
        regions = [
            (each.get("completed_by", each.get("id", "")), result["value"])
            for each in done
            for result in each["result"]
            if "value" in result
        ]
        if "annotations" not in task:
            lists = (value for value in task.values() if isinstance(value, list))
            regions = [(task.get("annotator", ""), r) for own in lists for r in own]
        for index, (author, region) in enumerate(regions, start=1):
            if not isinstance(region, dict) or "ranges" not in region:
                continue
            author = author.get("email", author.get("id")) if isinstance(author, dict) else author
            where = f"task {task.get('id', number)}, region {index}"
            # Frames count from 1, and a range includes its end.
            ranges = [(finite(r["start"]) - 1, finite(r["end"])) for r in region["ranges"]]
            labels = region.get("timelinelabels")
            if not labels or not isinstance(labels, list):
                raise DassError(f"{path}, {where}: has no label")
            spans = [Span(clean_name(label), *each, where) for label in labels for each in ranges]
            videos[name][str(author)] += spans
    return {
        name: Annotation(path, choose_tracks(path, own, options, "annotator"), FRAMES, exact=True)
        for name, own in videos.items()
    }
