"""A trained Two-Stream run, ready to classify clips."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dass.data.classes import ClassNames
from dass.errors import DassError
from dass.progress import Monitor
from dass.runs.folder import BaseRecord, RunFolder
from dass.video.backbone import channels_first
from dass.video.pipeline import batched
from dass.video.store import Store
from dass.video.two_stream.clips import Clip, find_clips, open_clip
from dass.video.two_stream.config import Config
from dass.video.two_stream.fusion import Scores, fused
from dass.video.two_stream.network import TwoStream
from dass.video.two_stream.stacking import as_batch

TEST_FRAMES = 25
_FRAMES_AT_ONCE = 5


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
    # In per cent: spatial, temporal, average and, if one was fitted, svm.
    accuracy: dict[str, float]
    # For each clip's path, its true class and each of those ways' choice.
    clips: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Classifier:
    """`task` counts the data sets that it was trained on from 1."""

    network: TwoStream
    record: Record
    # For each task, or for none: a row of weights and a bias for each class.
    svm: list[Scores]

    def predict(self, path: Path | str, task: int = 1) -> dict[str, str]:
        """The class that each stream and each fusion chooses."""
        classes, svm = self._task(task).classes, self.svm[task - 1] if self.svm else None
        probabilities = self.probabilities(Clip(Path(path), self.record.config, Store()), task)
        ways = fused(probabilities[None], svm)
        return {way: classes[scores.argmax()] for way, scores in ways.items()}

    def probabilities(self, clip: Clip, task: int) -> Scores:
        """(2 streams, classes): the mean over 25 evenly spaced frames × 10 crops."""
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
        """On a folder per class. It refuses a clip that the run has seen."""
        known, monitor, truths = ClassNames(self._task(task).classes, ""), monitor or Monitor(), {}
        seen = {digest for each in self.record.tasks for digest in each.digests}
        for name, paths in find_clips(Path(root)).items():
            if (index := known.find(name)) is None:
                raise DassError(f"{Path(root, name)}: the run has no such class")
            for path in paths:
                if open_clip(path).digest() in seen:
                    raise DassError(
                        f"{path}: the run was trained on this clip, so cannot test on it"
                    )
                truths[path] = known.names[index]
        monitor.started("classifying", len(truths))
        clips = {}
        for path, truth in truths.items():
            chosen = self.predict(path, task)
            clips[str(path)] = {"truth": truth} | chosen
            monitor.advanced(1)
        accuracy = {
            way: 100 * sum(row[way] == row["truth"] for row in clips.values()) / len(clips)
            for way in chosen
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
