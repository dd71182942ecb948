"""A table's frame or time column says where its rows lie."""

import json
import resource
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from dass import load
from dass.data import DataSet, ReadOptions, check
from dass.inference.inputs import open_input
from dass.training import TrainConfig, evaluate_run, train
from testing.models import SMALL
from testing.shared import ROOT
from tests.stack.lab import assert_refused, table

ACTIONS = [("walk", 2, 5), ("sit", 9, 12), ("run", 14, 17)]
START = datetime(2026, 1, 2, 23, 59, 50)


def truth(times):
    names = np.full(len(times), "background", object)
    for name, start, end in ACTIONS:
        names[(times >= start) & (times < end)] = name
    return names


def write(root, header, rows, labels=None):
    labels = labels or table([("label", "start_seconds", "end_seconds"), *ACTIONS])
    for folder, text in (("features", table([header, *rows])), ("labels", labels)):
        (root / folder).mkdir(exist_ok=True)
        for video in "ab":
            (root / folder / f"{video}.csv").write_text(text)
    return root


def sensor(root, heading, times, show=lambda t: f"{t:.4f}", labels=None):
    """Its first channel is the true time plus 100, which interpolation keeps."""
    rows = [(show(t), f"{t + 100.001:.4f}", f"{np.cos(t):.3f}") for t in times]
    return write(root, (heading, "x", "y"), rows, labels)


def read(root, **options):
    """The data set, and each frame's true time and class."""
    data = DataSet(root, ReadOptions(**options))
    video = data.videos["a"]
    return data, video.features()[0] - 100.001, np.array(data.classes.names, object)[video.labels]


def assert_labels_lie_right(root, **options):
    data, times, names = read(root, **options)
    assert (names != truth(times)).sum() <= 2 * len(ACTIONS) and data.columns == ["x", "y"]
    return data, times


EVEN = np.arange(1000) / 50
DROPOUT = np.delete(EVEN, np.s_[275:425])
CLOCKS = {
    "time_s": lambda t: f"{t:.3f}",
    "Time": lambda t: f"{t:.2f}",
    "time (ms)": lambda t: round(1000 * t),
    "millis": lambda t: round(1000 * t) + 7_000_000,
    "timestamp": lambda t: 1_767_000_000_000 + round(1000 * t),
    "Timestamp [ns]": lambda t: 1_767_000_000 * 10**9 + round(1e9 * t),
    "seconds_elapsed": lambda t: f'"{t:.2f}"'.replace(".", ","),
    "when": lambda t: (START + timedelta(seconds=t)).isoformat(" ", "milliseconds"),
    "clock": lambda t: f"{START + timedelta(seconds=t):%H:%M:%S.%f}",
    "date": lambda t: f"{START + timedelta(seconds=t):%m/%d/%Y %I:%M:%S.%f %p}",
    "": lambda t: f"{t:.2f}",
    "Arrival_Time": lambda t: 1_767_000_000_000 + round(1000 * t),
    "sensor timestamp [ns]": lambda t: 6 * 10**17 + round(1e9 * t),
    "MATLAB": lambda t: f"{START + timedelta(seconds=t):%d-%b-%Y %H:%M:%S.%f}",
    "unheard of": lambda t: f"{t:.2f}",
    "logged": lambda t: f"{START + timedelta(seconds=t):%d.%m.%Y %H:%M:%S:%f}"[:-3],
}


@pytest.mark.parametrize("heading", CLOCKS)
@pytest.mark.parametrize("options", [{}, {"fps": 50}, {"fill_gaps": True}], ids=str)
def test_labels_follow_the_clock_across_a_dropout(tmp_path, heading, options):
    root = sensor(tmp_path, heading, DROPOUT, CLOCKS[heading])
    data, times = assert_labels_lie_right(root, **options)
    np.testing.assert_allclose(times, EVEN if "fill_gaps" in options else DROPOUT, atol=1e-3)
    assert data.fps == 50
    assert any(("interpolated" if "fill_gaps" in options else "dropouts") in n for n in data.notes)


@pytest.mark.parametrize(
    ("times", "show"),
    [
        (np.arange(1040) / 52, "{:.4f}".format),
        (EVEN + np.random.default_rng(0).uniform(0, 0.015, 1000), "{:.4f}".format),
        (EVEN, lambda t: t - 0.03 * (t == 6)),
        (DROPOUT, "{:.1f}".format),
        (np.arange(3, 1000) / 50, lambda t: int(t)),
    ],
    ids=["fast", "jittery", "out of turn", "tenths", "whole seconds"],
)
def test_an_imperfect_clock(tmp_path, times, show):
    data, times, names = read(sensor(tmp_path, "time (s)", times, show), fps=50)
    assert (names != truth(times)).mean() < 0.02
    assert data.columns == ["x", "y"]


def test_a_clock_without_a_unit_takes_it_from_fps(tmp_path):
    root = sensor(tmp_path, "time", DROPOUT, lambda t: round(1000 * t))
    assert_refused(root, "--fps")
    assert_labels_lie_right(root, fps=50)
    assert_refused(root, "a.csv", "a step of 20", "--fps is 25", fps=25)


def test_a_spreadsheets_dates_are_not_taken_for_seconds(tmp_path):
    root = sensor(tmp_path, "timestamp", DROPOUT, lambda t: f"{46_024.4 + t / 86_400:.10f}")
    assert_refused(root, "--fps")
    assert_labels_lie_right(root, fps=50)


def test_a_missing_time_is_estimated_and_a_bad_cell_is_named(tmp_path):
    root = sensor(tmp_path, "time_s", EVEN, lambda t: "NA" if t in (0, 3) else t)
    assert assert_labels_lie_right(root)[0].fps == 50
    rows = [(CLOCKS["when"](t), np.sin(t), np.cos(t)) for t in EVEN]
    write(root, ("when", "x", "y"), [*rows, ("Total", 1.5, 2.5)])
    assert_refused(root, "line 1002: its time cannot be read")
    write(root, ("when", "x", "y"), [(rows[0][0], "#DIV/0!", 1.5), *rows[1:]])
    assert_refused(root, "line 2, column 2: expected a number")


def test_a_rate_that_contradicts_the_clock_is_refused_unless_the_clock_is_dropped(tmp_path):
    root = sensor(tmp_path, "time_s", EVEN, lambda t: t / 2)
    assert_refused(root, "a.csv", "100 rows a second", "--fps is 50", "--drop-column", fps=50)
    assert_labels_lie_right(root, fps=50, drop_columns=["Time (s)"])


def test_labels_are_on_a_clock_that_starts_late(tmp_path):
    data, _ = assert_labels_lie_right(sensor(tmp_path, "time_s", EVEN[300:]))
    assert any("1 segments end before" in note for note in data.notes)
    labels = [(name, start + 5e4, end + 5e4) for name, start, end in ACTIONS]
    labels = table([("label", "start_seconds", "end_seconds"), *labels])
    assert_labels_lie_right(sensor(tmp_path, "time_s", EVEN, lambda t: t + 5e4, labels))


UNIX = START.replace(tzinfo=UTC).timestamp()
MOMENTS = {
    "unix": lambda t: round(1000 * (UNIX + t)),
    "iso": CLOCKS["when"],
    "zoned": lambda t: f"{START + timedelta(hours=1, seconds=t):%Y-%m-%dT%H:%M:%S.%f}+01:00",
    "american": CLOCKS["date"],
    "time of day": CLOCKS["clock"],
}


def segments_at(show, late=0):
    rows = ((name, show(start + late), show(end + late)) for name, start, end in ACTIONS)
    return table([("label", "start", "end"), *rows])


@pytest.mark.parametrize("of_labels", MOMENTS)
@pytest.mark.parametrize("of_features", ["unix", "american", "time of day"])
def test_labels_may_write_a_moment_in_another_way(tmp_path, of_features, of_labels):
    labels = segments_at(MOMENTS[of_labels])
    assert_labels_lie_right(sensor(tmp_path, "time", DROPOUT, MOMENTS[of_features], labels))


@pytest.mark.parametrize("late", [-3600, 3600, 86_400])
def test_labels_in_another_zone_or_on_another_day_are_refused(tmp_path, late):
    root = sensor(tmp_path, "time", EVEN, MOMENTS["unix"], segments_at(MOMENTS["iso"], late))
    assert_refused(root, "a.csv", "runs from 2026-01-02 23:59:50 UTC", "time zone")


@pytest.mark.parametrize("form", ["%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%Y-%m-%d %H:%M"])
def test_a_time_after_a_date_has_hours_and_minutes(tmp_path, form):
    def show(t):
        return f"{START + timedelta(minutes=round(50 * t)):{form}}"

    assert_labels_lie_right(sensor(tmp_path, "time", DROPOUT, show, segments_at(show)))


def test_labels_may_share_the_unit_of_a_clock_that_names_none(tmp_path):
    def uptime(t):
        return 49 * 10**12 + round(1e9 * t)

    root = sensor(tmp_path, "timestamp", DROPOUT, uptime, segments_at(uptime))
    assert_labels_lie_right(root, fps=50)


@pytest.mark.parametrize(
    ("heading", "show"),
    [
        ("", lambda n: n + 77 * (n > 300)),
        ("", lambda n: n % 400),
        ("time", lambda n: 5000 + 20 * n),
        ("time", lambda n: 2 * 10**12 + 2 * 10**7 * n),
        ("time", lambda n: 1_767_000_000 + n // 50),
    ],
    ids=["filtered", "joined", "milliseconds", "uptime", "whole seconds"],
)
def test_a_table_that_holds_its_own_labels_keeps_each_with_its_row(tmp_path, heading, show):
    names, header = truth(EVEN), (heading, "x", "y", "activity")
    rows = [(show(n), t + 100.001, np.cos(t), names[n]) for n, t in enumerate(EVEN)]
    assert list(read(write(tmp_path, header, rows, table([header, *rows])))[2]) == list(names)
    assert open_input(tmp_path / "features/a.csv", ReadOptions(), 2, None, None).frames == 1000


def test_a_packet_counter_that_wraps_shows_lost_packets(tmp_path):
    root = sensor(tmp_path, "PacketCounter", DROPOUT, lambda t: round(65_500 + 50 * t) % 2**16)
    assert_refused(root, "no row for 150 frames", "--drop-column 'PacketCounter'", fps=50)
    _, times = assert_labels_lie_right(root, fps=50, fill_gaps=True)
    np.testing.assert_allclose(times, EVEN, atol=1e-3)


@pytest.mark.parametrize(
    ("header", "line"),
    [("", "{:.2f},{},{}"), ("# time x y\n", "{:.2f} {} {}"), ("time,x,y\n", "{:.2f},{},{};")],
    ids=["no header", "numpy", "wisdm"],
)
def test_other_ways_to_save_a_clock(tmp_path, header, line):
    root = sensor(tmp_path, "time", DROPOUT)
    lines = (line.format(t, t + 100.001, np.cos(t)) + "\n" for t in DROPOUT)
    text = header + "".join(lines)
    for video in "ab":
        (root / f"features/{video}.csv").write_text(text)
    data, times, names = read(root, fps=50)
    assert data.channels == 2 and list(names) == list(truth(DROPOUT))
    np.testing.assert_allclose(times, DROPOUT, atol=1e-3)


@pytest.mark.parametrize(
    ("heading", "show"),
    [("distance", lambda t: t + np.sin(t) / 3), ("time_since_step", lambda t: t % 8)],
)
def test_a_rising_measurement_is_not_a_clock(tmp_path, heading, show):
    assert read(sensor(tmp_path, heading, EVEN, show), fps=50)[0].columns == [heading, "x", "y"]


@pytest.mark.parametrize(
    ("times", "cause"),
    [(np.tile(EVEN, 2), "line 1002: its time is earlier"), (EVEN.repeat(2), "repeats a time")],
)
def test_a_clock_that_goes_back_or_repeats_is_refused(tmp_path, times, cause):
    assert_refused(sensor(tmp_path, "time_s", times), "a.csv", cause, "--drop-column 'time_s'")


IN_FRAMES = table(
    [("label", "start_frame", "end_frame"), *((n, 50 * a, 50 * b) for n, a, b in ACTIONS)]
)


@pytest.mark.parametrize("heading", ["frame", "Frame No.", "frame_idx", "", "index"])
def test_skipped_frames_are_gaps(tmp_path, heading):
    root = sensor(tmp_path, heading, DROPOUT, lambda t: round(50 * t), IN_FRAMES)
    assert_refused(root, "a.csv", "no row for 150 frames, from frame 275", "--fill-gaps")
    _, times = assert_labels_lie_right(root, fill_gaps=True)
    np.testing.assert_allclose(times, EVEN, atol=1e-3)


@pytest.mark.parametrize(
    ("times", "first"),
    [(EVEN, 1), (EVEN[::5], 0), (EVEN[::-1], 0), (EVEN, 123_456)],
    ids=["from 1", "every fifth", "unsorted", "a camera's counter"],
)
def test_other_numberings(tmp_path, times, first):
    root = sensor(tmp_path, "frame", times, lambda t: round(50 * t) + first, IN_FRAMES)
    _, found, names = read(root)
    np.testing.assert_allclose(found, np.sort(times), atol=1e-3)
    assert list(names) == list(truth(np.sort(times)))


def test_frames_before_the_first_row_are_a_gap(tmp_path):
    root = sensor(tmp_path, "frame", EVEN[40:], lambda t: round(50 * t), IN_FRAMES)
    assert list(read(root, fill_gaps=True)[2]) == list(truth(EVEN))


def test_a_label_for_each_row_needs_no_gaps_filled(tmp_path):
    root = sensor(tmp_path, "", DROPOUT, lambda t: round(50 * t), "\n".join(truth(DROPOUT)))
    assert len(assert_labels_lie_right(root)[1]) == len(DROPOUT)


@pytest.mark.parametrize("heading", ["time_s", "frame"])
@pytest.mark.parametrize("start", [0, 4, 1_767_000_000])
@pytest.mark.parametrize("fill_gaps", [False, True])
def test_one_table_may_hold_both_the_features_and_the_labels(tmp_path, heading, start, fill_gaps):
    def key(t):
        return f"{start + t:.2f}" if heading == "time_s" else round(50 * t) + start // 4000

    rows = [
        (key(t), t + 100.001, np.cos(t), n) for t, n in zip(DROPOUT, truth(DROPOUT), strict=True)
    ]
    header = (heading, "x", "y", "activity")
    root = write(tmp_path, header, rows, table([header, *rows]))
    if heading == "frame" and not fill_gaps:
        assert_refused(root, "--fill-gaps")
    else:
        assert_labels_lie_right(root, fill_gaps=fill_gaps)


def test_a_repeated_frame_is_refused(tmp_path):
    root = sensor(tmp_path, "frame", np.insert(EVEN, 30, EVEN[29]), lambda t: round(50 * t))
    assert_refused(root, "a.csv, line 32: repeats frame 29")


def test_a_frame_past_the_limit_is_refused_before_any_gap_is_filled(tmp_path):
    root = write(tmp_path, ("frame", "x"), [(0, 0.5), (1, 0.25), (10**12, 0.5)])
    assert_refused(root, "line 4", "limit", fill_gaps=True)


def test_rows_of_empty_cells_are_gaps(tmp_path):
    rows = [("", "") if 275 <= n < 425 else (t + 100.001, np.cos(t)) for n, t in enumerate(EVEN)]
    root = write(tmp_path, ("x", "y"), [*rows, ("", "")], IN_FRAMES)
    assert_refused(root, "a.csv, line 427", "--fill-gaps")
    np.testing.assert_allclose(assert_labels_lie_right(root, fill_gaps=True)[1], EVEN, atol=1e-3)


@pytest.mark.parametrize("key", ["frame", "time_s"])
@pytest.mark.parametrize("animals", [("mouse 2", "mouse 10"), (1, 2)])
def test_rows_that_share_a_frame_are_animals_side_by_side(tmp_path, key, animals):
    rows = [
        (n if key == "frame" else t, animal, np.sin(t) + 10 * place)
        for n, t in enumerate(EVEN)
        for place, animal in list(enumerate(animals))[:: 1 if n % 3 else -1]
    ]
    data = DataSet(write(tmp_path, (key, "track", "x"), rows, IN_FRAMES), ReadOptions())
    assert data.columns == [f"{animal} x" for animal in animals]
    expected = np.sin(EVEN) + np.array([[0], [10]])
    np.testing.assert_allclose(data.videos["a"].features(), expected, atol=1e-5)


def test_a_run_takes_its_rate_and_its_segments_times_from_the_clock(tmp_path):
    root = sensor(tmp_path, "time_s", DROPOUT)
    other = root / "features/b.csv"
    other.write_text(other.read_text().replace(",100.", ",99."))
    trained = train(TrainConfig(str(root), options=SMALL, epochs=1), root / "run")
    assert evaluate_run(root / "run").scores == trained.scores
    predictor = load(root / "run")
    segments = predictor.segments(root / "features/a.csv")
    assert predictor.record.config.fps == 50 and segments[-1].end_seconds == pytest.approx(20)
    assert [s.start_seconds for s in segments] == pytest.approx(
        [DROPOUT[s.start_frame] for s in segments]
    )


def test_nothing_is_left_out_without_a_word(tmp_path):
    root = sensor(tmp_path, "time_s", EVEN)
    for name in (
        "features/c.csv",
        "features/d.csv",
        "labels/c.csv",
        "labels/d.xlsx",
        "features/e.slp",
    ):
        (root / name).write_text((root / name).with_name("a.csv").read_text())
    (root / "splits").mkdir()
    (root / "splits/train.split1.bundle").write_text("a")
    (root / "splits/test.split1.bundle").write_text("b")
    for notes in (DataSet(root, ReadOptions(), [1]).notes, check(root).notes):
        said = " ".join(notes)
        assert "labels/d.xlsx, features/e.slp" in said and "no labels and are left out: d." in said
        assert "neither list of split 1: c." in said


@pytest.mark.parametrize(
    "content",
    [b"\0" * 2**20, b"1" * 2**20, b"1," * 2**19, b'"1,2,3\n' + b"1,2,3\n" * 2**17],
    ids=["zeros", "one cell", "one row", "an open quote"],
)
def test_a_huge_malformed_table_is_refused_in_little_memory(tmp_path, content):
    root = sensor(tmp_path, "time_s", EVEN)
    (root / "features/a.csv").write_bytes(
        b"x,y,z\n" + content + content[7:].replace(b'"', b"") * 60
    )
    done = subprocess.run(
        [sys.executable, "-m", "dass", "check", root],
        capture_output=True,
        text=True,
        cwd=ROOT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "a.csv" in done.stdout and "memory" not in done.stdout.replace(tmp_path.name, "")


def test_a_table_at_another_rate_is_predicted_at_the_runs(tmp_path):
    def at(rate):
        (root := tmp_path / str(rate)).mkdir()
        return sensor(root, "time_s", np.arange(20 * rate) / rate)

    config = TrainConfig(str(at(10)), epochs=1, subsample=2, options=SMALL)
    train(config, tmp_path / "run")
    predictor = load(tmp_path / "run")
    own = predictor.probabilities(tmp_path / "10/features/a.csv")
    faster, slower = (at(rate) / "features/a.csv" for rate in (30, 5))
    np.testing.assert_allclose(predictor.probabilities(faster), own.repeat(3, 1), atol=1e-6)
    np.testing.assert_allclose(predictor.probabilities(slower), own[:, ::2], atol=1e-6)
    assert predictor.segments(faster)[-1].end_frame == 600

    # An earlier release stored any --fps, whatever the clock said.
    stored = json.loads((record := tmp_path / "run/run.json").read_text())
    del stored["fps_follows_clock"]
    stored["config"]["fps"] = 30
    record.write_text(json.dumps(stored | {"format_version": 4}))
    unchanged = load(tmp_path / "run").probabilities(tmp_path / "10/features/a.csv")
    np.testing.assert_array_equal(unchanged, own)
