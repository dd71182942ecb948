"""How often, how long and how soon a behaviour occurs, and how far two sources agree on that."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError
from dass.metrics.labelling import UNKNOWN, Labelling, stretches
from dass.metrics.segments import count_hits

Floats = NDArray[np.float64]
_MAX_BINS = 10_000
# Times are compared in steps of this length, so that rounding never decides.
_STEP = 1e-6


class Track(NamedTuple):
    """One class in one recording. Times count from the recording's start."""

    bouts: Floats  # a row of (start, end) for each
    known: Floats  # the same for the stretches in which the class was annotated
    length: float
    is_open_ended: bool  # whether the recording may go on without any bout

    @staticmethod
    def of(labels: Labelling, name: str, is_open_ended: bool) -> "Track":
        track, edges = labels.track(name), (labels.edges - labels.edges[0]).round(6)
        bouts, known = (edges[stretches(mask)] for mask in (track == 1, track != UNKNOWN))
        return Track(bouts, known, float(edges[-1]), is_open_ended)

    def lasting(self, length: float) -> "Track":
        """An open-ended recording, once it is known to be longer."""
        if not self.is_open_ended or length <= self.length:
            return self
        return self._replace(known=np.vstack([self.known, [self.length, length]]), length=length)


def without_brief_bouts(labels: Labelling, names: Sequence[str], shortest: float) -> Labelling:
    """A track for each of the classes, in which a bout shorter than `shortest` does not occur."""
    tracks = labels.tracks(names)
    for track in tracks.values.T if shortest else ():
        bouts = stretches(track == 1)
        for start, end in bouts[np.diff(labels.edges[bouts])[:, 0] < shortest - _STEP]:
            track[start:end] = 0
    return tracks


def bins_of(length: float, size: float | None, video: str) -> Iterator[tuple[float, float]]:
    count = max(1, math.ceil(length / size - _STEP)) if size else 1
    if count > _MAX_BINS:
        raise DassError(f"{video}: --bin {size:g} gives it more than {_MAX_BINS:,} bins")
    return itertools.pairwise([*(round(n * (size or 0), 6) for n in range(count)), length])


def measures(track: Track, start: float, end: float, unit: str) -> dict[str, Any]:
    """A bout counts where it starts, and its time where it lies. What cannot be known is None."""
    own = track.bouts[(start <= track.bouts[:, 0]) & (track.bouts[:, 0] < end)]
    observed = _total(track.known.clip(start, end))
    is_cut_short = track.is_open_ended and end >= track.length
    found = {
        "bouts": len(own),
        f"total_{unit}": _total(track.bouts.clip(start, end)),
        f"mean_{unit}": _total(own) / len(own) if len(own) else None,
        f"latency_{unit}": float(own[0, 0] - start) if len(own) else None,
    }
    found = found if observed else dict.fromkeys(found)
    return found | {f"observed_{unit}": None if is_cut_short else observed}


def agreement(pairs: Sequence[tuple[Track, Track]], unit: str) -> dict[str, Any]:
    """For one class, from two sources' tracks of each video. Only time that both know counts."""
    shared, hits, counts, totals = np.zeros((2, 2)), 0, [], []
    for pair in pairs:
        edges = np.unique([t for own in pair for part in own[:2] for t in part.flat])
        middles, widths = (edges[:-1] + edges[1:]) / 2, np.diff(edges)
        is_known = _inside(middles, pair[0].known) & _inside(middles, pair[1].known)
        if not is_known.any():
            continue
        present = [_inside(middles, own.bouts) & is_known for own in pair]
        np.add.at(shared, (present[0].astype(int), present[1].astype(int)), widths * is_known)
        steps = np.rint(edges / _STEP).astype(np.int64)
        bouts = [np.insert(steps[stretches(own)], 0, 0, axis=1) for own in present]
        hits += count_hits(*bouts)[-1]
        counts.append([len(own) for own in bouts])
        totals.append([widths[own].sum() for own in present])
    count, total = np.reshape(counts, (-1, 2)).T, np.reshape(totals, (-1, 2)).T
    whole, chance = shared.sum(), shared.sum(0) @ shared.sum(1)
    return {
        "videos": len(counts),
        "first_bouts": int(count[0].sum()),
        "second_bouts": int(count[1].sum()),
        f"first_{unit}": float(total[0].sum()),
        f"second_{unit}": float(total[1].sum()),
        "kappa": _ratio(shared.trace() * whole - chance, whole**2 - chance),
        "frame_f1": _ratio(200 * shared[1, 1], total.sum()),
        "f1_50": _ratio(200 * hits, count.sum()),
        "bouts_correlation": _correlation(count),
        "total_correlation": _correlation(total),
    }


def _total(spans: Floats) -> float:
    return float((spans[:, 1] - spans[:, 0]).sum())


def _inside(times: Floats, spans: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(spans.ravel(), times) % 2 == 1)


def _ratio(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if denominator > _STEP else None


def _correlation(both: NDArray[Any]) -> float | None:
    """Pearson's, over the videos. Any two points lie on a line, so it needs three."""
    return (
        float(np.corrcoef(both)[0, 1]) if both.shape[1] > 2 and both.std(1).min() > _STEP else None
    )
