"""Temporal segments from the VGG Image Annotator: its two exports as CSV, and its project file."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dass.data.annotations import Annotation
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.data.readers import tables
from dass.data.readers.documents import expecting, finite
from dass.data.readers.label_rows import POINTS_NOTE
from dass.data.readers.lines import loosen
from dass.data.readers.tables import Header, Table
from dass.data.spans import Span
from dass.errors import DassError
from dass.files import opened_text


class _Record(NamedTuple):
    video: str
    times: list[float]
    values: dict[str, Any]  # by attribute
    where: str


def is_header(header: Header) -> bool:
    return header.find("temporal segment start", "temporal coordinates") is not None and all(
        name in header.headings for name in ("file list", "metadata")
    )


def read_export(table: Table, options: ReadOptions) -> dict[str, Annotation]:
    column, records = table.header.headings.index, []
    attributes: dict[str, Any] = {}
    with expecting(table.path, "VIA export"), opened_text(table.path) as file:
        # The attributes are JSON in a comment, and not quoted as a cell would be.
        for _, line in zip(range(table.header.row.line), file, strict=False):
            if line.startswith("# ATTRIBUTE"):
                attributes, _ = json.JSONDecoder().raw_decode(line.partition("=")[2].strip())
    rows = tables.read_rows(table.path, table.delimiter, strict=False)
    for row in (row for row in rows if row.line > table.header.row.line and row[0][:1] != "#"):
        with expecting(row.location, "row of a VIA export"):
            if "temporal coordinates" in table.header.headings:
                times = list(map(finite, json.loads(row[column("temporal coordinates")])))
            else:
                cells = [row[column(f"temporal segment {end}")] for end in ("start", "end")]
                commas = tables.has_decimal_commas(cells, table.delimiter)
                times = [tables.parse_time(cell, commas, row.location) for cell in cells]
            video, values = (json.loads(row[column(name)]) for name in ("file list", "metadata"))
            records.append(_Record(str(video[0]), times, dict(values), f"line {row.line}"))
    with expecting(table.path, "VIA export"):
        return _annotations(table.path, records, attributes, options)


def read_project(
    path: Path, project: dict[str, Any], options: ReadOptions
) -> dict[str, Annotation]:
    with expecting(path, "VIA project"):
        records = []
        for key, entry in project["metadata"].items():
            file = project["file"][str(project["view"][str(entry["vid"])]["fid_list"][0])]
            times = list(map(finite, entry["z"]))
            records.append(_Record(str(file["fname"]), times, entry["av"], f"entry {key!r}"))
        return _annotations(path, records, project["attribute"], options)


def _annotations(
    path: Path, records: Iterable[_Record], attributes: dict[str, Any], options: ReadOptions
) -> dict[str, Annotation]:
    """Labels the segments by their only attribute, or by the one that --label-column names."""
    found: dict[str, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    notes = []
    for record in records:
        if len(record.times) != 2:
            notes = [POINTS_NOTE]
            continue
        values = {key: value for key, value in record.values.items() if value not in ("", None)}
        if not values:
            raise DassError(f"{path}, {record.where}: has no label")
        for key, value in values.items():
            about = attributes.get(key, key)
            about = about if isinstance(about, dict) else {"aname": about}
            # An attribute with a list of options stores the option's id.
            label = clean_name(str((about.get("options") or {}).get(str(value), value)))
            span = Span(label, record.times[0], record.times[1], record.where)
            found[str(about["aname"])][record.video].append(span)
    names = [
        n for n in found if not options.label_column or loosen(n) == loosen(options.label_column)
    ]
    if not found:
        raise DassError(f"{path}: has no temporal segments")
    if len(names) != 1:
        raise DassError(
            f"{path}: pass --label-column with the attribute that holds the labels, one of: "
            f"{', '.join(map(repr, list(found)[:12]))}"
        )
    return {
        v: Annotation(path, spans, SECONDS, notes=notes) for v, spans in found[names[0]].items()
    }
