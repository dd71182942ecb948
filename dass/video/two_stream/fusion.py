"""Late fusion of the two streams' class probabilities, which come as (clips, 2, classes)."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]


def _joined(probabilities: Scores) -> Scores:
    normalised = probabilities / np.linalg.norm(probabilities, axis=2, keepdims=True)
    return np.asarray(normalised.reshape(len(probabilities), -1), np.float32)


def fit_svm(probabilities: Scores, labels: list[int]) -> Scores:
    """A row of weights and a bias for each class. Every class must have a clip."""
    # Imported here because it takes a second.
    from sklearn.svm import LinearSVC

    svm = LinearSVC(multi_class="crammer_singer", max_iter=100_000, random_state=0)
    svm.fit(_joined(probabilities), labels)
    rows = np.column_stack([svm.coef_, svm.intercept_]).astype(np.float32)
    # For two classes it has one row, which speaks for the second.
    return np.concatenate([-rows, rows]) if len(rows) == 1 else rows


def fused(probabilities: Scores, svm: Scores | None) -> dict[str, Scores]:
    """(clips, classes) for each way to choose a class."""
    ways = {
        "spatial": probabilities[:, 0],
        "temporal": probabilities[:, 1],
        "average": probabilities.mean(1),
    }
    return (
        ways if svm is None else ways | {"svm": _joined(probabilities) @ svm[:, :-1].T + svm[:, -1]}
    )
