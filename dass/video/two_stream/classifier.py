"""A trained Two-Stream run, and the late fusion of its two streams."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dass.data.classes import ClassNames
from dass.errors import DassError
from dass.progress import Monitor
from dass.runs.folder import BaseRecord, RunFolder
from dass.video.decoding import open_clip
from dass.video.pipeline import as_batch, batched, channels_first
from dass.video.store import Store
from dass.video.two_stream.clips import Clip, find_clips
from dass.video.two_stream.config import Config
from dass.video.two_stream.network import TwoStream

TEST_FRAMES = 25
_FRAMES_AT_ONCE = 5
Scores = NDArray[np.float32]


@dataclass(frozen=True)
class Task:
    """One of the data sets that a run was trained on."""

    classes: list[str]
    digests: list[str]  # its clips' digests, so that none is later scored as a test clip


@dataclass(frozen=True)
class Record(BaseRecord):
    TASK = "two-stream"

    config: Config
    tasks: list[Task]


@dataclass(frozen=True)
class Evaluation:
    """The result of `Classifier.evaluate`.

    Attributes:
        accuracy: The accuracy in percent of each method: "spatial", "temporal", "average" and, if
            an SVM was fitted, "svm".
        clips: For each clip's path, the true class under "truth" and each method's prediction.
    """

    accuracy: dict[str, float]
    clips: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Classifier:
    """A trained Two-Stream run, as `load` and `train` return it."""

    network: TwoStream
    record: Record
    # One SVM per task, with a row of weights and a bias for each class. Empty if none was fitted.
    svm: list[Scores]

    def predict(self, path: Path | str, task: int = 1) -> dict[str, str]:
        """Classifies one clip.

        Args:
            path: A video file, or a folder of numbered images.
            task: Which training data set's classes to choose from, counted from 1.

        Returns:
            The class chosen by each method: "spatial", "temporal", "average" and, if an SVM was
            fitted, "svm".
        """
        classes, svm = self._task(task).classes, self.svm[task - 1] if self.svm else None
        probabilities = self.probabilities(Clip(Path(path), self.record.config, Store()), task)
        methods = fused(probabilities[None], svm)
        return {method: classes[scores.argmax()] for method, scores in methods.items()}

    def probabilities(self, clip: Clip, task: int) -> Scores:
        """Averages the class probabilities over 25 evenly spaced frames × 10 crops.

        Args:
            clip: The decoded clip.
            task: Which training data set's heads to use, counted from 1.

        Returns:
            An array of shape (2, classes): the spatial stream, then the temporal stream.
        """
        device, parts = next(self.network.parameters()).device, []
        frames = np.linspace(clip.starts[0], clip.starts[-1], TEST_FRAMES).round().astype(int)
        for some in batched(frames.tolist(), _FRAMES_AT_ONCE):
            crops = [crop for n in some for crop in clip.sample(n).ten_crops(clip.config.crop)]
            with torch.inference_mode():
                logits = self.network.eval()(*(channels_first(x, device) for x in as_batch(crops)))
            parts.append(logits[task - 1].softmax(2))
        return torch.cat(parts).mean(0).cpu().numpy()

    def evaluate(
        self, root: Path | str, task: int = 1, monitor: Monitor | None = None
    ) -> Evaluation:
        """Classifies labelled clips. A clip that the run was trained on raises a DassError.

        Args:
            root: A folder with a subfolder of clips for each class.
            task: Which training data set's classes to choose from, counted from 1.
            monitor: Receives progress.

        Returns:
            Each method's accuracy, and its prediction for each clip.
        """
        known, monitor, truths = ClassNames(self._task(task).classes, ""), monitor or Monitor(), {}
        seen = {digest for each in self.record.tasks for digest in each.digests}
        for name, paths in find_clips(Path(root)).items():
            if (index := known.find(name)) is None:
                raise DassError(f"{Path(root, name)}: the run has no such class")
            for path in paths:
                if open_clip(path).digest() in seen:
                    raise DassError(
                        f"{path}: the run was trained on this clip; remove it from the test clips"
                    )
                truths[path] = known.names[index]
        monitor.started("classifying", len(truths))
        clips = {}
        for path, truth in truths.items():
            chosen = self.predict(path, task)
            clips[str(path)] = {"truth": truth} | chosen
            monitor.advanced(1)
        accuracy = {
            method: 100 * sum(row[method] == row["truth"] for row in clips.values()) / len(clips)
            for method in chosen
        }
        return Evaluation(accuracy, clips)

    def _task(self, task: int) -> Task:
        if not 1 <= task <= len(self.record.tasks):
            raise DassError(f"task must be from 1 to {len(self.record.tasks)}, not {task}")
        return self.record.tasks[task - 1]


def build_network(record: Record) -> TwoStream:
    network = TwoStream(record.config, [len(task.classes) for task in record.tasks])
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def load(run: Path | str, device: str | torch.device | None = None) -> Classifier:
    """Opens a run folder that `train` wrote.

    Args:
        run: The run's folder.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Returns:
        A `Classifier`, with `predict` and `evaluate`.
    """
    folder = RunFolder(run, Record)
    svm = [np.array(rows, np.float32) for rows in folder.finished_results().get("svm", [])]
    network, record, _ = folder.load(build_network, device)
    return Classifier(network, record, svm)


def _svm_inputs(probabilities: Scores) -> Scores:
    normalised = probabilities / np.linalg.norm(probabilities, axis=2, keepdims=True)
    return np.asarray(normalised.reshape(len(probabilities), -1), np.float32)


def fit_svm(probabilities: Scores, labels: list[int]) -> Scores:
    """Fits on (clips, 2, classes), and returns weights and a bias per class. Each needs a clip."""
    # Imported here because it takes a second.
    from sklearn.svm import LinearSVC

    svm = LinearSVC(multi_class="crammer_singer", max_iter=100_000, random_state=0)
    svm.fit(_svm_inputs(probabilities), labels)
    rows = np.column_stack([svm.coef_, svm.intercept_]).astype(np.float32)
    # With two classes, scikit-learn gives one row, which scores the second class.
    return np.concatenate([-rows, rows]) if len(rows) == 1 else rows


def fused(probabilities: Scores, svm: Scores | None) -> dict[str, Scores]:
    """Turns (clips, 2, classes) into (clips, classes) scores for each stream and each fusion."""
    methods = {
        "spatial": probabilities[:, 0],
        "temporal": probabilities[:, 1],
        "average": probabilities.mean(1),
    }
    if svm is not None:
        methods["svm"] = _svm_inputs(probabilities) @ svm[:, :-1].T + svm[:, -1]
    return methods
