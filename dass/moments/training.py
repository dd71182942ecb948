"""From a data set to a finished run of 2D-TAN or S-2D-TAN."""

import hashlib
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dass.data.features import Scratch
from dass.devices import seed_torch, seeded
from dass.metrics.spans import Instance, iou
from dass.moments.config import DETECTOR, Config, Source
from dass.moments.corpus import Annotated, Corpus, binned, read_corpus
from dass.moments.evaluation import Evaluation, baseline_scores, evaluate
from dass.moments.finder import Finder
from dass.moments.networks import Detector, Grounder, Record, build_network
from dass.moments.resolution import choose_clips
from dass.moments.text import SentenceEncoder, read_glove, words_of
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.loop import TaskRun
from dass.runs.optimizers import FlatAdam
from dass.runs.resume import stored_inputs
from dass.runs.trainer import NetworkTrainer

# A video's number, and one of its sentences or all of its actions.
_Example = tuple[int, list[Instance]]


class Trainer(NetworkTrainer[FlatAdam]):
    network: Grounder | Detector
    max_gradient_norm = 10.0

    def __init__(
        self, network: Grounder | Detector, record: Record, videos: list[Annotated]
    ) -> None:
        self.config, self.videos, scratch = record.config, videos, Scratch()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        super().__init__(
            network, FlatAdam([weights], self.config.learning_rate), self.config.epochs
        )
        self.labels = {name: index for index, name in enumerate(record.classes)}
        self.bins = [scratch.store(binned(v.features), v.features.source) for v in videos]
        self.examples: list[_Example] = [(n, video.truths) for n, video in enumerate(videos)]
        if isinstance(network, Grounder):
            self.examples = [(n, [truth]) for n, truths in self.examples for truth in truths]

    def steps_in(self, epochs: int) -> int:
        return epochs * math.ceil(len(self.examples) / self.config.batch_size)

    def step_losses(self, epoch: int) -> Generator[Tensor, None, None]:
        order = seeded([self.config.seed, epoch], self.device).permutation(len(self.examples))
        for batch in np.array_split(order, self.steps_in(1)):
            yield self._loss([self.examples[index] for index in batch])

    def _loss(self, batch: Sequence[_Example]) -> Tensor:
        def placed(arrays: Sequence[np.typing.ArrayLike], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(self.device, dtype)

        videos = list(dict.fromkeys(video for video, _ in batch))
        bins = placed([self.bins[video]() for video in videos], torch.float32)
        # The empty span stands for a video without actions, and overlaps nothing.
        overlaps = [
            iou(
                self.network.video.shares * self.videos[video].features.frames,
                [t[1:3] for t in truths] or [(0, 0)],
            )
            for video, truths in batch
        ]
        best = placed([own.max(1) for own in overlaps], torch.float32)
        if isinstance(self.network, Detector):
            labels = [
                np.array([self.labels[str(t.label)] for t in truths] or [0])[own.argmax(1)]
                for (_, truths), own in zip(batch, overlaps, strict=True)
            ]
            return self.network.loss(bins, best, placed(labels, torch.long))
        owners = torch.tensor([videos.index(video) for video, _ in batch], device=self.device)
        candidates = self.network.candidates(bins).index_select(0, owners)
        sentences = self.network.text([truths[0].label for _, truths in batch])
        return self.network.span_loss(self.network(candidates, sentences), best)


def train(
    source: Source | Path | str,
    out: Path | str,
    config: Config | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
) -> Evaluation:
    """Trains, then scores the last epoch beside a baseline that does not see the video.

    Args:
        source: A `Source`, or the folder of a data set with segmentation labels.
        out: The run folder to write. Bad input changes nothing on disk.
        config: The settings. By default `Config.preset()`.
        resume: Whether to continue the run in `out` from its last checkpoint. Settings that
            you leave out keep the run's own values.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.

    Returns:
        The test videos' `scores`, and the `baseline`'s.
    """
    config, folder = config or Config.preset(), RunFolder(out, Record)
    source = source if isinstance(source, Source) else Source(str(source))
    with TaskRun(folder, resume, overwrite, device, monitor) as run:
        if stored := run.stored():
            config, source = config.inheriting(stored.config), source.inheriting(stored.source)
        source = source.absolute()
        corpus = read_corpus(source, config.model, **stored_inputs(stored))
        if stored:
            corpus = corpus.as_begun(stored.training_videos)
        if config.clips is None:
            clips = stored.config.clips if stored else None
            config = replace(config, clips=clips or choose_clips(config, corpus.train, run.monitor))
        seed_torch(config.seed, run.device)
        record, network = _plan(config, source, corpus, stored)
        trainer = Trainer(network.to(run.device), record, corpus.train)
        run.start(record, trainer, corpus.labelled)
        run.fit(trainer)
        evaluation = evaluate(Finder(network.eval(), record, config.epochs), corpus, run.monitor)
        blind = baseline_scores(corpus, config, network.video.shares)
        evaluation = replace(evaluation, baseline=blind)
        run.finish(trainer, evaluation.as_json())
    return evaluation


def _plan(
    config: Config, source: Source, corpus: Corpus, stored: Record | None
) -> tuple[Record, Grounder | Detector]:
    said = [str(truth.label) for video in corpus.train for truth in video.truths]
    classes, vocabulary, vectors, encoder = list[str](), list[str](), None, None
    if config.model == DETECTOR:
        classes = sorted(set(said))
    elif config.text_encoder:
        encoder = SentenceEncoder(config.text_encoder, config.width)
        config = replace(config, text_encoder=encoder.pinned.name)
    elif stored and config.glove and config.glove == stored.config.glove:
        # The run keeps only the file's name. Its checkpoint has the vectors.
        vocabulary = stored.vocabulary
    elif config.glove:
        # The vectors are frozen, so the test sentences' words teach nothing.
        said += [str(truth.label) for video in corpus.test for truth in video.truths]
        vocabulary, vectors = read_glove(Path(config.glove), {w for s in said for w in words_of(s)})
        config = replace(config, glove=Path(config.glove).name, word_width=vectors.shape[1])
    else:
        vocabulary = sorted({word for sentence in said for word in words_of(sentence)})
    spans = repr([[tuple(truth) for truth in video.truths] for video in corpus.train])
    record = Record(
        config,
        source,
        corpus.channels,
        {video.name: video.digest() for video in corpus.train},
        hashlib.sha256(spans.encode()).hexdigest(),
        classes,
        vocabulary,
        encoder.pinned if encoder else None,
        corpus.fps,
        corpus.columns,
        corpus.extraction,
    )
    network = build_network(record, encoder)
    if vectors is not None:
        network.state_dict()["text.words.weight"][1:] = vectors
    return record, network
