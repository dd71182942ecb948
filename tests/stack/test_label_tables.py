"""Text files of labels: the table is found, its columns get roles, and its rows get times."""

import numpy as np
import pytest

from dass import DassError
from dass.data import ReadOptions, check
from dass.data.annotations import on_frames
from dass.data.readers import label_tables
from dass.data.readers.registry import read_annotations
from testing.shared import shared
from tests.stack.lab import FPS, LABELS, SEGMENTS, assert_reads_right, assert_refused, table
from tests.stack.test_label_files import HEADER, TIMED, clock, write

CLASSES = ["background", "cut tomato", "stir"]
STARTS = [(n, name) for n, name in enumerate(LABELS) if n == 0 or name != LABELS[n - 1]]
RUNS = [(name, a, b) for (a, name), (b, _) in zip(STARTS, [*STARTS[1:], (100, "")], strict=True)]
IDS = [str(CLASSES.index(name)) for name in LABELS]


def placed(path, frames=100, **options):
    """Returns a label for each frame, and the notes."""
    options = ReadOptions(**options)
    (annotation,) = read_annotations(path, options).values()
    spans, notes = on_frames(annotation, frames, options, f"there are {frames} frames")
    names = [span.label for span in spans for _ in range(int(span.end - span.start))]
    return names, annotation.notes + notes


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.txt", frames=100, **options):
        (tmp_path / name).write_bytes(text.encode())
        return placed(tmp_path / name, frames, **options)

    return read


def one_hot(classes=CLASSES, yes=1, no=0):
    return [[yes if name == column else no for column in classes] for name in LABELS]


def numbered(rows, first=0, step=1):
    return [[round(first + n * step, 3), *row] for n, row in enumerate(rows)]


def elan_row(name, start, end, who=""):
    times = [(clock(t), f"{t:.3f}", round(1000 * t)) for t in (start, end, end - start)]
    return ["gesture", who, *(form for forms in times for form in forms), name]


ROWS = [[name] for name in LABELS]
# Each is tried with every delimiter and ending.
KINDS = {
    "ranges in seconds": [(s, e, n) for n, s, e in TIMED],
    "ranges on a clock": [(clock(s), clock(e), n) for n, s, e in TIMED],
    "ranges that touch": [(s, e, n) for n, s, e in SEGMENTS],
    "label first": SEGMENTS,
    "ranges from 1": [(s + 1, e, n) for n, s, e in RUNS],
    "inclusive ranges": [(s, e - 1, n) for n, s, e in RUNS],
    "dashed ranges": [(f"{s + 1}-{e}", n) for n, s, e in RUNS],
    "frames": list(enumerate(LABELS)),
    "frames from 1": list(enumerate(LABELS, start=1)),
    "frames backwards": [("Frame", "Phase"), *list(enumerate(LABELS))[::-1]],
    "every fifth frame": [("frame", "label"), *list(enumerate(LABELS))[::5]],
    "a clock": numbered(ROWS, step=0.1),
    "a slow clock": [("time", "label"), *numbered(ROWS[::5], step=0.5)],
    "a fast clock": [("time", "label"), *numbered(np.repeat(ROWS, 3, 0), step=1 / 30)],
    "start frames": STARTS,
    "start times": [(n / FPS, name) for n, name in STARTS],
    "headed start times": [("time", "label"), *((n / FPS, name) for n, name in STARTS)],
    "headed starts": [("label", "start_frame"), *((name, n) for n, name in STARTS)],
    "headed ranges": [("start", "end", "label"), *((s, e, n) for n, s, e in TIMED)],
}


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("delimiter", ["\t", ",", ";", " "])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_with_every_delimiter(read, kind, delimiter, name):
    assert read(table(KINDS[kind], delimiter), name, fps=FPS)[0] == LABELS


DATES = [f"2024-03-01 10:00:{n / FPS:06.3f}" for n in range(100)]
TABLES = {
    "an unknown heading": [("frame", "what"), *enumerate(LABELS)],
    "unknown times": [("label", "t0", "t1"), *TIMED],
    "no times": [("label", "score"), *((name, 0.5) for name in LABELS)],
    "milliseconds": [("time_ms", "label"), *numbered(ROWS, step=100)],
    "dates": [("timestamp", "label"), *zip(DATES, LABELS, strict=True)],
    "dates over midnight": [
        ("time", "label"),
        *((f"01/02/2024 23:59:{55 + n / FPS:.1f}", LABELS[n]) for n in range(50)),
        *((f"02/02/2024 00:00:0{n / FPS:.1f}", LABELS[50 + n]) for n in range(50)),
    ],
    "a time of entry": [("time", "label", "start", "end"), *((7, *each) for each in TIMED)],
    "since 1970": [("timestamp", "label"), *numbered(ROWS, 1_700_000_000_000, 100)],
    "frames from 5000": [("frame", "label"), *numbered(ROWS, 5000)],
    "an index and a clock": [("", "time", "label"), *numbered(numbered(ROWS[::5], step=0.5))],
    "frames at the clock's rate": [
        ("frame", "time", "label"),
        *numbered(numbered(np.repeat(ROWS, 2, 0), step=0.05)),
    ],
    "ranges of frames at another rate": [
        ("start_frame", "end_frame", "start_time", "end_time", "label"),
        *((s * 2, e * 2, s, e, n) for n, s, e in TIMED),
    ],
    "times under Frame": [("Frame", "Phase"), *((clock(n / FPS), x) for n, x in enumerate(LABELS))],
    "images": [("frame", "label"), *((f"v2_{n:04}.jpg", x) for n, x in enumerate(LABELS))],
    "a pandas series": [("", 0), *enumerate(LABELS)],
    "elan with a column for its tier": [
        ("Begin Time - ss.msec", "End Time - ss.msec", "Duration - ss.msec", "steps"),
        *((s, e, e - s, n) for n, s, e in TIMED),
    ],
    "numbered ranges": numbered([(s, e, n) for n, s, e in TIMED], 1),
    "ranges with scores": [(s, e, n, 0.75) for n, s, e in TIMED],
    "one-hot": [CLASSES, *one_hot()],
    "one-hot with an index": [["", *CLASSES], *numbered(one_hot())],
    "one-hot without background": [["frame", *CLASSES[1:]], *numbered(one_hot(CLASSES[1:]))],
    "one-hot on a clock": [["time", *CLASSES], *numbered(one_hot(), step=0.1)],
    "one-hot floats": [CLASSES, *one_hot(yes="1.000", no="0.000")],
    "one-hot words": [CLASSES, *one_hot(yes=True, no=False)],
    "one-hot ticks": [["frame", *CLASSES[1:]], *numbered(one_hot(CLASSES[1:], no=""))],
    "one-hot under a title": [["Kitchen study"], CLASSES, *one_hot()],
    "elan": [elan_row(*segment) for segment in TIMED],
    "elan with a participant": [elan_row(*segment, "cook") for segment in TIMED],
    "elan in milliseconds": [("t", "", 100 * s, 100 * e, n) for n, s, e in SEGMENTS],
    "elan with a header": [
        ("Tier", "Begin Time - ss.msec", "End Time - ss.msec", "Annotation"),
        *(("t", s, e, n) for n, s, e in TIMED),
    ],
}


@pytest.mark.parametrize("kind", TABLES)
def test_other_tables(read, kind):
    assert read(table(TABLES[kind], "\t"), fps=FPS)[0] == LABELS


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
@pytest.mark.parametrize(
    "rows",
    [
        list(enumerate(IDS)),
        [(s, e, CLASSES.index(n)) for n, s, e in RUNS],
        [(CLASSES.index(n), s, e) for n, s, e in RUNS],
        [(s, CLASSES.index(n)) for s, n in STARTS],
    ],
)
def test_labels_may_be_numbers(read, rows, delimiter):
    assert read(table(rows, delimiter), fps=FPS)[0] == IDS


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize(
    "classes",
    [
        ("0", "1", "2"),
        ("-1", "0.5", "10"),
        ("1 walk", "2 run", "3 sit"),
        ("step 1", "step 2", "step 10"),
        ("cut, slowly", "pour, 2", "step, left"),
        ("start, step", "frame, label", "end"),
        ("0-5 mph", "5-10 mph", "10 20 mph"),
        ("1,2", "2,3", "3,4"),
    ],
)
def test_one_label_a_frame_is_not_a_table(read, classes, name):
    for names in ([classes[int(n)] for n in IDS], [classes[n % 3] for n in range(100)]):
        assert read("\n".join(names), name) == (names, [])


def test_classes_may_have_the_names_of_headings(read):
    names = dict(zip(CLASSES, ("start", "step", "stop"), strict=True))
    text = table([["frame", *names.values()], *numbered(one_hot())])
    assert read(text)[0] == [names[name] for name in LABELS]


def test_audacity(read):
    rows = [(2, 5, "cut tomato"), (6, 6, "bell"), (7, 9, "2")]
    text = "".join(f"{s:.6f}\t{e:.6f}\t{n}\n\\\t100.000000\t900.000000\n" for s, e, n in rows)
    names, notes = read(text, frames=10, fps=1)
    assert names == [
        *["background"] * 2,
        *["cut tomato"] * 3,
        *["background"] * 2,
        *"22",
        "background",
    ]
    assert "single instant" in notes[0]
    assert read(text, fps=FPS)[0][20:50] == ["cut tomato"] * 30


def test_skipped_frames_are_gaps(read):
    rows = [(n, name) for n, name in enumerate(LABELS) if name != "background"]
    for timed in (rows, [(n / FPS, name) for n, name in rows]):
        names, notes = read(table(timed), fps=FPS)
        assert names == LABELS and "rows are missing, first after line 50" in notes[0]


def test_a_clock_gives_the_rate_if_the_lengths_agree(lab):
    write(lab, table([("time", "label"), *numbered(ROWS, step=1 / 30)]))
    assert assert_reads_right(lab).fps == 30
    assert_refused(lab, "a.csv", "at 10 frames a second", "--fps", fps=FPS)
    write(lab, table(KINDS["a slow clock"]))
    assert_refused(lab, "a.csv", "--fps")


def test_a_slow_clock_with_a_unit_gives_its_rate(lab):
    write(lab, table([("time (s)", "label"), *numbered(ROWS, step=20)]))
    assert assert_reads_right(lab).fps == 0.05


@pytest.mark.parametrize("header", [[], [("Frame", "Phase")]])
def test_labels_at_another_rate(read, header):
    dense = [name for name in LABELS for _ in range(25)][:-24]
    dense[503:510] = ["blink"] * 7
    text = table([*header, *enumerate(dense)], "\t") if header else "\n".join(dense)
    with pytest.raises(DassError, match=r"25 labels a frame.*--label-fps 25$"):
        read(text, fps=1)
    with pytest.raises(DassError, match="pass --fps"):
        read(text, label_fps=25)
    names, notes = read(text, fps=1, label_fps=25)
    assert names == dense[::25] and "'blink'" in notes[0]
    with pytest.raises(DassError, match="its rows end at frame 206"):
        read(text, fps=1, label_fps=12)


def test_other_rates_of_frames(read):
    assert read("\n".join(LABELS[::5]), fps=FPS, label_fps=2)[0] == LABELS
    tripled = table([HEADER, *((n, 3 * s, 3 * e) for n, s, e in SEGMENTS)])
    assert read(tripled, fps=FPS, label_fps=30)[0] == LABELS
    # A row for every 25th frame, and as many rows as features.
    assert read(table([("frame", "label"), *numbered(ROWS, step=25)]))[0] == LABELS


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(21, 50, "G1"), (61, 90, "G2")], "line 1: nothing shows whether .* --units"),
        ([(21, 50, "G1"), (51, 90, "G2")], "line 2: .* may be inclusive; pass --units"),
        ([(2, 5, "G1"), (5, 9, "G2")], "could be seconds.* --units"),
        ([(0, "G1"), (5, "G2"), (9, "G1")], "could be seconds.* --units"),
        ([(2.0, 3.5, "G1"), (5.5, 1.5, "G2"), (8.0, 1.5, "G1")], "has no header"),
        ([(20, 55), (55, 70), (80, 95)], "has no header"),
        ([(2.5, 2.5, "a"), (4.5, 4.5, "b")], "every label ends where it starts"),
        ([(n, "lick") for n in (3, 5, 20, 27, 60, 64, 90)], "not evenly spaced"),
        ([(n // 2, name) for n, name in enumerate(LABELS * 2)], "line 2: has the same frame"),
        ([(0, "stir"), ("1x", "stir"), *list(enumerate(LABELS))[2:]], "line 2: expected a time"),
        (list(enumerate(LABELS))[:70], "has 70 labels"),
        (one_hot(), "add a header that names their classes"),
        ([CLASSES, *one_hot()[:99], [0, 1, 1]], "line 101: 'stir' overlaps 'cut tomato'"),
        ([("start", "end", "verb", "noun"), (0, 9, "a", "b")], "--label-column .* verb, noun"),
        ([("frame", "x"), *numbered([[0.25]] * 100)], "--label-column"),
        ([("label", "start_frame", "end_s"), *SEGMENTS], "'end_s' may say when labels end"),
        ([("label", "start_frame", "n_frames"), *SEGMENTS], "'n_frames' may say when"),
        ([("time", "label", "edge"), (2.5, "a", "on"), (3.5, "a", "off")], "'edge' may say when"),
        ([(2.5, "a"), (4.0, "a"), (5.0, "b"), (6.4, "b")], "not evenly spaced"),
        ([("NA", LABELS[0]), *list(enumerate(LABELS))[1:]], "line 1: expected a time"),
        ([("#REF!", LABELS[0]), *list(enumerate(LABELS))[1:]], "line 1: expected a time"),
        ([[n] for n in range(100)], "has no header"),
        ([[f"<{n}> ({s}-{e}) [0]"] for n, s, e in SEGMENTS], "has no header"),
    ],
)
def test_an_ambiguous_or_faulty_table_is_refused(read, rows, cause):
    with pytest.raises(DassError, match=rf"a\.txt.*{cause}"):
        read(table(rows, "\t"), fps=FPS)


def test_options_settle_what_a_file_does_not(read):
    text = "".join(f"{s + 1} {e} {n} \n" for n, s, e in SEGMENTS)
    assert read(text, units="frames-from-1")[0] == LABELS
    assert (
        read(table([("time", "label"), *enumerate(LABELS)]), fps=FPS, units="frames")[0] == LABELS
    )
    rows = [(s, e, "hand", n) for n, s, e in SEGMENTS]
    assert read(table(rows), label_column="4")[0] == LABELS
    text = table([("start", "end", "label", "Main Verb"), *rows])
    assert read(text, label_column="main_verb")[0] == LABELS
    with pytest.raises(DassError, match="has no column 'noun'; its columns are: start, end"):
        read(text, label_column="noun")
    text = table([*TABLES["elan"], ["speech", *elan_row("hello", 0, 1)[1:]]], "\t")
    with pytest.raises(DassError, match=r"several tiers .* --track"):
        read(text, fps=FPS)
    assert read(text, fps=FPS, tracks=["gesture"])[0] == LABELS


def test_a_short_segment_takes_the_frame_that_it_lies_in(read):
    rows = [(0, 2.1, "a"), (2.1, 2.4, "b"), (2.4, 5, "a"), (6.6, 6.9, "c"), (8.1, 8.2, "d")]
    rows += [(8.3, 8.4, "e"), (9.0, 9.2, "f"), (9.2, 10, "g")]
    names, notes = read(table(rows), frames=10, fps=1)
    assert names == [*"aabaa", "background", "c", "background", "d", "g"]
    assert "2 of its segments" in notes[0] and "'e' of line 6" in notes[0]


def test_check_lists_every_overlap(lab):
    rows = [("stir", 0, 90), ("cut", 10, 20), ("pour", 15, 30), ("cut", 80, 95)]
    write(lab, table([HEADER, *rows]))
    assert [problem.split(", ")[1] for problem in check(lab).problems] == [
        "line 3: 'cut' overlaps 'stir' of line 2",
        "line 4: 'pour' overlaps 'stir' of line 2",
        "line 4: 'pour' overlaps 'cut' of line 3",
        "line 5: 'cut' overlaps 'stir' of line 2",
    ]
    write(lab, table([HEADER, *((f"class {n}", 0, 99) for n in range(5000))]))
    problems = check(lab).problems
    assert len(problems) == 51 and "more overlaps" in problems[-1]


def test_a_huge_file_is_refused_before_it_is_parsed(read, monkeypatch):
    with pytest.raises(DassError, match="has a line of more than"):
        read("1," * 10**6)
    monkeypatch.setattr(label_tables, "MAX_FRAMES", 1000)
    with pytest.raises(DassError, match="longer than the limit"):
        read("stir\n" * 2000)


def test_a_real_table_of_three_raters_gets_as_far_as_its_own_faults(tmp_path):
    text = shared("data/lab_files/open_field_labels.csv").read_text()
    for folder in ("features", "labels"):
        (tmp_path / folder).mkdir()
    (tmp_path / "labels/all.csv").write_text(text)
    for video in {line.split(";")[5].strip('"') for line in text.splitlines()[1:]}:
        np.save(tmp_path / f"features/{video}.npy", np.ones((2, 16_000), "f4"))
    assert "--label-column with one of: file, Experimenter" in check(tmp_path).problems[0]
    options = {"fps": 25, "label_column": "type"}
    problems = check(tmp_path, **options).problems
    assert "choose one with --track" in problems[0] and not any(
        "all.npy" in each for each in problems
    )
    found = check(tmp_path, **options, tracks=["rater3"])
    assert found.lengths and all("overlaps" in problem for problem in found.problems)
