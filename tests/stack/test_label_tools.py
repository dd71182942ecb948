"""The files of annotation tools, and those that `dass predict` writes."""

import json

import numpy as np
import pytest

from dass import DassError
from dass.data import ReadOptions
from dass.data.readers.registry import read_annotations
from dass.report.predictions import TimedSegment, by_frame, write_segments
from testing.shared import shared
from tests.stack.lab import (
    FPS,
    LABELS,
    SEGMENTS,
    assert_reads_right,
    assert_refused,
    table,
)
from tests.stack.test_label_files import EVENTS, TIMED, tabular, write
from tests.stack.test_label_tables import RUNS, placed


def write_for_both(lab, text, name):
    (lab / "groundTruth/b.txt").unlink(missing_ok=True)
    write(lab, text, name)


@pytest.mark.parametrize("offset", [2.5, -4])
def test_a_boris_time_offset_is_subtracted(lab, offset):
    write(lab, tabular([(n, k, f"{float(t) + offset:.3f}") for n, k, t in EVENTS], offset=offset))
    assert_reads_right(lab)


def two_files(name="day 1"):
    header = ("Observation id", "Source", "Time offset (s)", "Media duration (s)", "FPS")
    header += ("Behavior", "Behavior type", "Time")
    about = (name, r"player #1:lead.mp4;C:\v\a.mp4;/v/b.mp4", 1, "2;10;10", "25;10;10")
    rows = [(*about, n, k, float(t) + later) for later in (3, 13) for n, k, t in EVENTS]
    return table([header, *rows])


def test_boris_files_in_a_row_are_labelled_one_by_one(lab):
    for name in ("day 1", "a"):
        write(lab, two_files(name))
        assert assert_reads_right(lab).fps == FPS
    write_for_both(lab, two_files(), "day 1.csv")
    assert_reads_right(lab)


def test_boris_files_in_a_row_may_be_one_video(lab):
    for folder in ("features", "groundTruth"):
        for path in (lab / folder).iterdir():
            path.unlink()
    np.save(lab / "features/day 1.npy", np.ones((3, 220), "f4"))
    (lab / "groundTruth/all.csv").write_text(two_files())
    whole = read_annotations(lab / "groundTruth/all.csv", ReadOptions())["day 1"]
    assert whole.seconds == 22 and [span.start for span in whole.spans] == [
        4,
        7.5,
        10,
        14,
        17.5,
        20,
    ]


def observation(files, offset=0, delays=None, events=EVENTS):
    every = [file for own in files.values() for file in own]
    return {
        "type": "MEDIA",
        "file": files,
        "time offset": offset,
        "events": [[float(time) + offset, "", name, "", ""] for name, _, time in events],
        "media_info": {
            "length": dict.fromkeys(every, 10.0),
            "fps": dict.fromkeys(every, 10.0),
            "offset": delays or {},
        },
    }


def project(**observations):
    kinds = {"cut tomato": "State event", "stir": "State event", "tap": "Point event"}
    ethogram = {name: {"code": name, "type": kind} for name, kind in kinds.items()}
    return json.dumps({"behaviors_conf": ethogram, "observations": observations})


def test_a_boris_project_labels_videos_by_observation_or_by_file(lab):
    a, b = observation({"1": ["x.avi"], "2": []}), observation({"1": ["/v/b.mp4"]}, 60)
    uncoded = observation({"1": ["c.mp4"]}, events=[])
    write_for_both(lab, project(a=a, second=b, third=uncoded), "study.boris")
    assert assert_reads_right(lab).fps == FPS
    a["events"].pop(-2)
    write_for_both(lab, project(a=a, second=b), "study.boris")
    assert_refused(lab, "study.boris, observation 'a', event 5", "never stops")


def test_a_second_boris_player_starts_at_its_offset(lab):
    later = [(name, kind, float(time) + 3) for name, kind, time in EVENTS]
    files = {"1": ["side.mp4"], "2": ["a.mp4"]}
    write(lab, project(one=observation(files, delays={"2": 3}, events=later)), "a.boris")
    assert_reads_right(lab)


def test_real_boris_files():
    path = shared("data/lab_files/test-multi-behaviors.boris")
    found = read_annotations(path, ReadOptions())["testvid"]
    assert (found.fps, found.seconds) == (30, 336)
    spans = [("mm", 9.955, 11.256), ("mm", 26.605, 31.705), ("aa", 28.205, 30.63)]
    assert sorted(span[:3] for span in found.spans) == sorted(spans)
    names, _ = placed(shared("data/lab_files/e3v813a-20210610T122332-122642_reencode.csv"), 5700)
    assert names.index("interact") == 896


def elan(slots, tiers):
    """An .eaf file without a schema location. An annotation is (id, text, slot, slot), or
    (id, text, parent, previous) in a tier whose name starts with "ref".
    """
    text = "<ANNOTATION_DOCUMENT><HEADER/><TIME_ORDER>"
    for slot, time in slots.items():
        value = "" if time is None else f'TIME_VALUE="{time}"'
        text += f'<TIME_SLOT TIME_SLOT_ID="{slot}" {value}/>'
    text += "</TIME_ORDER>"
    for (name, parent), annotations in tiers.items():
        text += f'<TIER TIER_ID="{name}"' + (f' PARENT_REF="{parent}">' if parent else ">")
        tag, keys = "ALIGNABLE_ANNOTATION", ("TIME_SLOT_REF1", "TIME_SLOT_REF2")
        if name.startswith("ref"):
            tag, keys = "REF_ANNOTATION", ("ANNOTATION_REF", "PREVIOUS_ANNOTATION")
        for key, label, *links in annotations:
            own = " ".join(f'{k}="{v}"' for k, v in zip(keys, links, strict=False))
            text += f'<ANNOTATION><{tag} ANNOTATION_ID="{key}" {own}>'
            text += f"<ANNOTATION_VALUE>{label}</ANNOTATION_VALUE></{tag}></ANNOTATION>"
        text += "</TIER>"
    return text + "</ANNOTATION_DOCUMENT>"


def test_elan_tiers_under_tiers(tmp_path):
    slots = {"p": "0.0", "q": "2000.5", "r": None, "s": 8000, "t": None}
    tiers = {
        ("ref words", "ref names"): [("w2", "y", "n1", "w1"), ("w1", "x", "n1")],
        ("ref names", "parts"): [("n1", "a", "p1"), ("n2", "b", "p2"), ("n3", "c", "p3")],
        ("parts", "whole"): [("p1", "", "p", "q"), ("p2", "", "q", "r"), ("p3", "", "r", "s")],
        ("whole", ""): [("all", "", "p", "s")],
        ("loose", ""): [("end", "", "s", "t")],
    }
    (path := tmp_path / "a.eaf").write_text(elan(slots, tiers))
    assert placed(path, 8, fps=1, tracks=["ref names"])[0] == list("aabbbccc")
    names, notes = placed(path, 8, fps=1, tracks=["ref words"])
    assert names == ["x", "y", *["background"] * 6] and "evenly" in notes[0]
    assert placed(path, 8, fps=1, tracks=["whole"]) == (["whole"] * 8, [])
    with pytest.raises(DassError, match="tier 'loose', annotation 1: is not aligned"):
        placed(path, 8, fps=1, tracks=["loose"])


def textgrid(is_long):
    fields = [("xmin", 0), ("xmax", 10), ("tiers?", "<exists>"), ("size", 2), ("item []:", "")]
    fields += [("class", '"TextTier"'), ("name", '"bell"'), ("xmin", 0), ("xmax", 10)]
    fields += [("points: size", 1), ("points [1]:", ""), ("number", 3), ("mark", '"a ""5"" !"')]
    fields += [("class", '"IntervalTier"'), ("name", '"steps"'), ("xmin", 0), ("xmax", 10)]
    fields += [("intervals: size", len(RUNS))]
    for number, (name, start, end) in enumerate(RUNS, start=1):
        fields += [(f"intervals [{number}]:", ""), ("xmin", f"{start}e-01"), ("xmax", end / FPS)]
        fields += [("text", f'"{name.replace("background", "")}"')]
    lines = [f"{k} = {v} " if is_long and v != "" else k if is_long else str(v) for k, v in fields]
    return 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n' + "\n".join(lines)


@pytest.mark.parametrize("is_long", [True, False])
def test_textgrids(lab, is_long):
    write(lab, textgrid(is_long), "a.TextGrid")
    assert_reads_right(lab, fps=FPS)
    assert_refused(lab, "lasts 10 s", fps=5)
    write(lab, textgrid(is_long)[:-30], "a.TextGrid")
    assert_refused(lab, "a.TextGrid: not a complete TextGrid", fps=FPS)


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


BOTH = [(f"{video}.mp4", *segment) for video in "ab" for segment in TIMED]
OPTIONS = {"cut tomato": "0", "stir": "1"}
ATTRIBUTES = {"1": {"aname": "step", "options": {v: k for k, v in OPTIONS.items()}}}
VIA = {
    "segments.csv": "# Exported using VGG Image Annotator\n# CSV_HEADER = metadata_id,file_list,"
    "temporal_segment_start,temporal_segment_end,metadata\n"
    + table(("k", quoted([v]), s, e, quoted({"step": n})) for v, n, s, e in BOTH),
    "everything.csv": f"# ATTRIBUTE = {json.dumps(ATTRIBUTES)}\n# CSV_HEADER = metadata_id,"
    "file_list,flags,temporal_coordinates,spatial_coordinates,metadata\n"
    + table(
        ("k", quoted([v]), 0, quoted([s, e]), "[]", quoted({"1": OPTIONS[n]}))
        for v, n, s, e in BOTH
    ),
    "project.json": json.dumps(
        {
            "attribute": ATTRIBUTES,
            "file": {v: {"fname": v} for v, *_ in BOTH},
            "view": {v: {"fid_list": [v]} for v, *_ in BOTH},
            "metadata": {
                f"{v}{s}": {"vid": v, "z": [s, e], "av": {"1": OPTIONS[n]}} for v, n, s, e in BOTH
            },
        }
    ),
}


@pytest.mark.parametrize("name", VIA)
def test_via(lab, name):
    write_for_both(lab, VIA[name], name)
    assert_reads_right(lab, fps=FPS)
    assert_refused(lab, "--label-column", "'step'", fps=FPS, label_column="hand")


def test_label_studio(lab):
    regions = [
        {"ranges": [{"start": s + 1, "end": e}], "timelinelabels": [n]} for n, s, e in SEGMENTS
    ]
    done = {"completed_by": 1, "result": [{"value": region} for region in regions]}
    tasks = [
        {"data": {"video": "/data/upload/3/0a1b2c3d-a.mp4"}, "annotations": [done]},
        {"video": "/data/local-files/?d=clips%2Fb.mp4", "videoLabels": regions},
        {"data": {"video": "c.mp4"}, "annotations": []},
    ]
    write_for_both(lab, json.dumps(tasks), "export.json")
    assert_reads_right(lab)
    tasks[0]["annotations"].append(done | {"completed_by": 2})
    write_for_both(lab, json.dumps(tasks), "export.json")
    assert_refused(lab, "several annotators", "--track")
    write_for_both(lab, json.dumps([tasks[0], tasks[1] | {"annotator": 2}]), "export.json")
    assert_reads_right(lab, tracks=["2"])


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.eaf", f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><a>&e12;</a>', "declares XML entities"),
        ("a.eaf", "<a>" * 10**5, "nested too deeply"),
        ("a.eaf", "<html/>", "not a complete ELAN file"),
        ("a.eaf", elan({"p": "nan"}, {}), "not a complete ELAN file"),
        ("a.eaf", elan({}, {("a", "b"): [], ("b", "a"): []}), "not a complete ELAN file"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.json", '{"a": 1', "not valid JSON"),
        ("a.json", '{"a": 1}', "no labels of a known kind"),
        ("a.json", '{"frames": 1e400, "segments": []}', "not a complete prediction"),
        ("a.boris", '{"observations": [], "behaviors_conf": 3}', "not a complete BORIS project"),
        ("a.TextGrid", '"ooTextFile" "TextGrid" 0 1 1e18', "not a complete TextGrid"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> soon\nstir", "line 3: expected a time"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_document_is_refused(lab, name, text, cause):
    write(lab, text, name)
    assert_refused(lab, name, cause, fps=FPS)


@pytest.mark.parametrize("fps", [1, 29.97, 240])
@pytest.mark.parametrize("file_format", ["txt", "csv", "json", "eaf", "vtt", "mstcn"])
def test_a_prediction_reads_back(tmp_path, file_format, fps):
    names = ["-1", "a<b&c", "é,x", "label", "(5%)", "-1"]
    edges = [0, 1, 40, 41, 70, 99, 100]
    segments = [
        TimedSegment(name, a, b, a / fps, b / fps, 0.5)
        for name, a, b in zip(names, edges, edges[1:], strict=False)
    ]
    path = tmp_path / f"a.{file_format}"
    write_segments(path, file_format, segments, "a", fps)
    options = {"fps": fps} if file_format in ("eaf", "vtt") else {}
    assert placed(path, **options) == (by_frame(segments), [])
    # Options that describe the true labels do not change a prediction.
    options |= {"units": "frames-from-1", "label_column": "verb", "tracks": ["steps"]}
    assert placed(path, **options) == (by_frame(segments), [])


def test_a_prediction_in_json_states_its_length_and_rate(tmp_path):
    segments = [TimedSegment(n, a, b, a / FPS, b / FPS, 1.0) for n, a, b in RUNS]
    write_segments(path := tmp_path / "a.json", "json", segments, "a", FPS)
    (found,) = read_annotations(path, ReadOptions()).values()
    assert (found.count, found.fps, found.seconds) == (100, FPS, 10)
    assert placed(path, 20, fps=2)[0] == LABELS[::5]
