"""A made-up behaviour lab for the tutorial: DeepLabCut's poses of one mouse, and BORIS's events."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.files import write_atomically
from dass.metrics.labelling import stretches

_FPS, _SECONDS, _MICE, _LABELLED = 25, 60, 12, 10
# Each point's place in pixels, ahead of the body's centre and to its left.
_BODY = {
    "snout": (42, 0),
    "left ear": (26, 9),
    "right ear": (26, -9),
    "centre": (0, 0),
    "tail base": (-36, 0),
}
_SCORER = "DLC_resnet50_openfieldJan1shuffle1_100000"
_EVENT_HEADINGS = (
    *("Observation id", "Media file", "Media duration (s)", "FPS", "Subject", "Behavior"),
    *("Behavior type", "Start (s)", "Stop (s)"),
)
_REST, _WALK, _REAR, _GROOM = range(4)


def write_simulated_lab(root: Path) -> None:
    """Twelve recordings, of which ten are labelled. Sniffing overlaps the other behaviours."""
    random, events, groups = np.random.default_rng(0), [], []
    for number in range(1, _MICE + 1):
        name, is_treated = f"mouse{number:02}", number % 2 == 0
        behaviours = _behaviours(random, is_treated)
        _write_poses(root / "features" / f"{name}{_SCORER}.csv", _poses(random, behaviours), random)
        groups.append((name, "treated" if is_treated else "control"))
        events += [
            (name, f"{name}.mp4", _SECONDS, _FPS, "mouse", label, "STATE", start / _FPS, end / _FPS)
            for label, track in behaviours.items()
            for start, end in stretches(track).tolist()
            if number <= _LABELLED
        ]
    _write_rows(root / "labels" / "events.csv", [_EVENT_HEADINGS, *events])
    _write_rows(root / "groups.csv", [("video", "group"), *groups])


def _behaviours(random: np.random.Generator, is_treated: bool) -> dict[str, NDArray[np.bool_]]:
    """Treated mice groom more, and rear less."""
    frames = _FPS * _SECONDS

    def bouts(states: NDArray[np.int64], seconds: float) -> NDArray[np.int64]:
        lengths = (_FPS * seconds * random.lognormal(0, 0.35, len(states))).astype(int)
        return states.repeat(lengths)[:frames]

    shares = (0.2, 0.35, 0.15, 0.3) if is_treated else (0.2, 0.4, 0.3, 0.1)
    posture = bouts(random.choice(4, 3 * _SECONDS, p=shares), 1.8)
    sniffs = bouts(random.choice(2, 3 * _SECONDS, p=(0.7, 0.3)), 1.5) == 1
    named = {"walk": posture == _WALK, "rear": posture == _REAR, "groom": posture == _GROOM}
    return named | {"sniff": sniffs & ~named["groom"]}


def _poses(
    random: np.random.Generator, does: dict[str, NDArray[np.bool_]]
) -> NDArray[np.complex128]:
    """(frames, points) as x + iy, seen from above."""
    walk, rear, groom, sniff = (np.convolve(own, np.ones(5) / 5, "same") for own in does.values())
    time = np.arange(len(walk)) / _FPS
    heading = np.exp(
        1j * (random.uniform(0, 7) + np.cumsum(0.02 * walk + random.normal(0, 0.03, len(walk))))
    )
    centre = 500 + 500j + np.cumsum(3 * walk * heading)
    body = np.tile([complex(*place) for place in _BODY.values()], (len(walk), 1))
    # A rearing mouse looks shorter. A grooming one tucks its head in, and turns it to and fro.
    body.real *= 1 - 0.35 * rear[:, None]
    body[:, :3] += (groom * (-10 + 5j * np.sin(25 * time)))[:, None]
    body[:, 0] += sniff * (5 + 3 * np.sin(45 * time))
    return np.asarray(centre[:, None] + random.uniform(0.92, 1.08) * body * heading[:, None])


def _write_poses(path: Path, points: NDArray[np.complex128], random: np.random.Generator) -> None:
    # A tracker now and then puts a point far off, and knows that it is unsure.
    is_lost = random.random(points.shape) < 0.02
    noise = random.normal(size=(2, *points.shape)) * np.where(is_lost, 80, 1.2)
    likelihood = np.where(is_lost, 0.1, 1) * random.uniform(0.9, 1, points.shape)
    values = np.stack([points.real + noise[0], points.imag + noise[1], likelihood], 2)
    header = [
        ["scorer", *[_SCORER] * 3 * len(_BODY)],
        ["bodyparts", *np.repeat(list(_BODY), 3)],
        ["coords", *["x", "y", "likelihood"] * len(_BODY)],
    ]
    rows = values.reshape(len(points), -1).round(2).tolist()
    _write_rows(path, [*header, *([frame, *row] for frame, row in enumerate(rows))])


def _write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_atomically(path, text.getvalue())
