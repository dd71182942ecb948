import numpy as np
import pytest
from pympi import Elan

from tests.stack.lab import (
    FEATURES,
    FPS,
    LABELS,
    SEGMENTS,
    assert_reads_right,
    assert_refused,
    place_of,
    table,
)

HEADER = ["label", "start_frame", "end_frame"]
TIMED = [(label, start / FPS, end / FPS) for label, start, end in SEGMENTS]


def write(lab, text, name="a.csv"):
    place_of(lab, f"groundTruth/{name}").write_bytes(text.encode())


def clock(seconds):
    return f"00:00:{seconds:06.3f}"


TABLES = {
    "frames": table([HEADER, *SEGMENTS]),
    "bare": table([["Start", "Stop", "Action"], *((s, e, name) for name, s, e in SEGMENTS[::-1])]),
    "seconds": table([["Behaviour", "Start time", "End time"], *TIMED], "\t"),
    "bare seconds": table([["class", "start", "end"], *TIMED]),
    "decimal commas": table([["label", "start (s)", "end (s)"], *TIMED], ";").replace(".", ","),
    "clock": table([["phase", "begin", "end"], *((n, clock(s), clock(e)) for n, s, e in TIMED)]),
    "milliseconds": table(
        [["label", "startMs", "endMs"], *((n, 100 * s, 100 * e) for n, s, e in SEGMENTS)]
    ),
    "durations": table(
        [["trial_type", "onset", "duration"], *((n, s, e - s) for n, s, e in TIMED)]
    ),
    "spreadsheet": "\ufeffKitchen study;;\r\n;;\r\n"
    + table([[h.upper() for h in HEADER], *SEGMENTS], ";").replace("\n", "\r\n;;\r\n"),
    "repeated": table([HEADER, *SEGMENTS, ("STIR", 60, 70)]),
    "a row a frame": table([["frame", "label"], *enumerate(LABELS, start=1)]),
    "empty for background": table([["", "label"], *enumerate(LABELS)]).replace("background", ""),
    "one column": "Label\n" + "\n".join(LABELS),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it(lab, name):
    write(lab, TABLES[name])
    assert not assert_reads_right(lab, fps=FPS).notes


@pytest.mark.parametrize(
    ("units", "shift"), [("frames-inclusive", (0, -1)), ("frames-from-1", (1, 0))]
)
def test_inclusive_ends_are_noticed_and_can_be_named(lab, units, shift):
    write(lab, table([HEADER, *((n, s + shift[0], e + shift[1]) for n, s, e in SEGMENTS)]))
    assert_refused(lab, "a.csv, line 3", "inclusive", "--units")
    assert_reads_right(lab, units=units)


def test_whole_numbers_that_could_be_seconds_are_not_guessed(lab):
    write(lab, table([["label", "start", "end"], ("stir", 2, 9)]))
    assert_refused(lab, "a.csv", "could be seconds")
    assert_refused(lab, "a.csv", "could be seconds", fps=FPS)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER, *SEGMENTS, ("stir", 50, 54)], "line 5: 'stir' overlaps 'cut tomato' of line 2"),
        ([HEADER, ("stir", 70, 55)], "line 2: 'stir' from 70 to 55 covers no frame"),
        ([HEADER, ("stir", 0, 10**12)], "line 2: ends at frame 1000000000000"),
        ([HEADER, ("stir", -1, 9)], "line 2: expected a time"),
        ([HEADER, ("stir", "NA", 9)], "line 2: expected a time"),
        ([HEADER, ("stir", 0.5, 9)], "line 2: frame numbers must be whole"),
        ([HEADER, ("", 0, 9)], "line 2: has no label"),
        ([HEADER, ("#1", 0, 9)], "would be a comment"),
        ([["label", "start_s", "end_s"], *TIMED], "pass --fps"),
        (
            [["frame", "label"], (2, "stir"), (2, "stir")],
            "line 3: has the same frame, 2, as line 2",
        ),
        ([HEADER[::-1], (9, 0, '"stir'), (99, 9, "stir")], "line 2: a quote is out of place"),
        ([(*segment, "left", "fast") for segment in SEGMENTS], "has no header"),
    ],
)
def test_a_bad_table_names_its_row(lab, rows, cause):
    write(lab, table(rows))
    assert_refused(lab, "a.csv", cause)


def test_a_title_does_not_become_a_class(lab):
    write(lab, "\n".join(["Kitchen study", *LABELS]), "a.txt")
    assert_refused(lab, "a.txt, line 1", "looks like a title")


def test_one_table_for_all_videos(lab):
    (lab / "groundTruth/b.txt").unlink()
    rows = [(video, *segment) for video in ("a.mp4", "B") for segment in SEGMENTS]
    np.save(lab / "features/b.npy", FEATURES)
    write(lab, table([["video", *HEADER], *rows]), "all.csv")
    assert_reads_right(lab, layout="channels-first")
    write(lab, table([["video", *HEADER], *rows, ("c", "stir", 0, 99)]), "all.csv")
    assert_refused(lab, "c.npy: no such file", "all.csv, line 8")


@pytest.mark.parametrize("arrange", [np.asarray, np.transpose])
def test_segments_orient_the_features_too(lab, arrange):
    (lab / "groundTruth/b.txt").rename(lab / "groundTruth/b.csv").write_text(TABLES["frames"])
    write(lab, TABLES["frames"])
    np.save(lab / "features/a.npy", arrange(FEATURES))
    assert_reads_right(lab)


EVENTS = sorted(
    (time, kind != "STOP", label, kind)
    for label, *times in TIMED
    for time, kind in zip(times, ("START", "STOP"), strict=True)
)
EVENTS = [(label, kind, f"{time:.3f}") for time, _, label, kind in EVENTS] + [("tap", "POINT", 9.9)]


def tabular(events=EVENTS, fps="10.000", duration="10.000", offset=0):
    header = "Observation id,Source,Time offset (s),Media duration (s),FPS,Subject,Behavior,"
    header += "Behavioral category,Modifier #1,Behavior type,Time,Image index,Comment\n"
    rows = (
        (
            "one",
            "player #1:a.mp4",
            offset,
            duration,
            fps,
            *(more or [""]),
            label,
            "",
            "",
            kind,
            time,
            "NA",
            "",
        )
        for label, kind, time, *more in events
    )
    return header + table(rows)


def older_tabular():
    above = [("Observation id", "one"), (), ("Time offset (s)", "0.0"), ("variable", "value"), ()]
    header = ("Time", "Media file path", "Total length", "FPS", "Subject", "Behavior", "Status")
    rows = ((time, "a.mp4", "10.000", "10.0", "cook", label, kind) for label, kind, time in EVENTS)
    return table([*above, header, *rows], "\t")


def aggregated():
    header = ("Observation id", "Media duration (s)", "FPS (frame/s)", "Subject", "Behavior")
    header += ("Behavior type", "Start (s)", "Stop (s)", "Duration (s)", "Image index start")
    events = [(n, "STATE", s, e, e - s) for n, s, e in TIMED] + [("tap", "POINT", 1, 1, "NA")]
    return table([header, *(("one", 10, 10, "No focal subject", *e, "NA") for e in events)])


@pytest.mark.parametrize("export", [tabular, older_tabular, aggregated])
def test_boris_exports_give_their_own_frame_rate(lab, export):
    write(lab, export())
    data = assert_reads_right(lab)
    assert data.fps == FPS and "point events" in data.notes[0]


@pytest.mark.parametrize("cell", ["25.000;30.000", "25.000|25.000", "NA"])
def test_boris_without_one_frame_rate_needs_the_flag(lab, cell):
    write(lab, tabular(fps=cell, duration=cell))
    assert_refused(lab, "a.csv, line 2", "--fps")
    assert_reads_right(lab, fps=FPS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (tabular(EVENTS[:-2]), "line 6: 'cut tomato' starts, and never stops"),
        (tabular([EVENTS[0], *EVENTS]), "line 2: 'cut tomato' starts, and never stops"),
        (tabular(EVENTS[1:]), "line 2: 'cut tomato' stops, but never started"),
        (tabular([*EVENTS, ("sip", "START", 3), ("sip", "STOP", 4)]), "line 9: 'sip' overlaps"),
        (tabular([EVENTS[0], ("cut tomato", "STOP", "NA")]), "line 3: expected a time"),
        (
            tabular(offset=2.5),
            "line 2: is at 2 s, before the video starts at the time offset of 2.5",
        ),
        (tabular(fps=5), "lasts 10 s, which at 5 frames a second is 50 frames"),
    ],
)
def test_a_bad_boris_export_names_its_row(lab, text, cause):
    write(lab, text)
    assert_refused(lab, "a.csv", cause)


def test_boris_subjects_are_not_mixed(lab):
    write(lab, tabular([*EVENTS, ("sip", "START", 3, "guest"), ("sip", "STOP", 4, "guest")]))
    assert_refused(lab, "line 9", "'guest'", "--track")
    assert_reads_right(lab, tracks=["no focal subject"])


def save_elan(lab, tiers, origin=0):
    document = Elan.Eaf()
    document.add_linked_file("a.mp4", mimetype="video/mp4", time_origin=origin or None)
    for tier, segments in tiers.items():
        document.add_tier(tier)
        for text, start, end in segments:
            document.add_annotation(tier, 100 * start - origin, 100 * end - origin, text)
    document.to_file(place_of(lab, "groundTruth/a.eaf"))


def test_elan_tiers_and_origin(lab):
    save_elan(lab, {"actions": SEGMENTS}, origin=1500)
    assert_refused(lab, "a.eaf", "--fps")
    assert_reads_right(lab, fps=FPS)
    save_elan(lab, {"actions": SEGMENTS, "remarks": [("blurred", 0, 50)]})
    assert_refused(lab, "'remarks'", "--track", fps=FPS)
    assert_refused(lab, "has no tier 'speech'", fps=FPS, tracks=["speech"])
    assert_reads_right(lab, fps=FPS, tracks=["Actions"])
    save_elan(lab, {"cut tomato": [("", *s[1:]) for s in SEGMENTS[::2]], "stir": [("", 55, 70)]})
    assert_reads_right(lab, fps=FPS, tracks=["cut tomato", "stir"])
    write(lab, (lab / "groundTruth/a.eaf").read_text()[:-200], "a.eaf")
    assert_refused(lab, "a.eaf", "not a complete ELAN file")
