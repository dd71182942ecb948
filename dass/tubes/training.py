"""From a data set to a finished run: the detector, and then the labeller of its tracks."""

import functools
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dass import training
from dass.devices import seed_torch
from dass.errors import DassError
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.loop import TaskRun
from dass.runs.trainer import StepTrainer
from dass.tubes.backbones import RESNET_18, load_resnet
from dass.tubes.boxes import fit_anchors
from dass.tubes.config import LIGHT, Config, Source
from dass.tubes.corpus import Corpus, read_corpus
from dass.tubes.evaluation import Evaluation, check_scorable, evaluate
from dass.tubes.finder import Finder
from dass.tubes.labelling import track_labels, train_labeller
from dass.tubes.network import Record, Yowo, build_network, labeller_folder, yowo_loss
from dass.tubes.sampling import Sampler, StoredVideo
from dass.tubes.tracking import Track, find_tracks
from dass.video.pipeline import prefetch
from dass.video.store import Store

# The labeller is small, and detecting every frame of a large data set takes hours.
_MAX_TRACKED_FRAMES = 100_000


class Trainer(StepTrainer):
    def __init__(self, network: Yowo, sampler: Sampler, config: Config) -> None:
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        optimizer = (
            torch.optim.Adam(
                weights, betas=(0.9, 0.99), weight_decay=config.weight_decay, fused=True
            )
            if config.network == LIGHT
            else torch.optim.SGD(weights, momentum=0.9, weight_decay=config.weight_decay)
        )
        super().__init__(network, optimizer, config)
        self.sampler, self.anchors, self.box_weight = sampler, network.anchors, config.box_weight

    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        with closing(prefetch(map(self.sampler.batch, steps))) as batches:
            for clips, truths in batches:
                raw = self.network(torch.from_numpy(clips).to(self.device))
                yield yowo_loss(raw, self.anchors, truths, self.box_weight)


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
    """Trains the detector and its tracks' labeller, and scores them without the feature bank.

    Args:
        source: A `Source`, or a data set's folder.
        out: The run folder to write. Bad input changes nothing on disk.
        config: The settings. By default `Config.preset()`.
        resume: Whether to continue the run in `out` from its last checkpoint. Settings that
            you leave out keep the run's own values.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.

    Returns:
        The test videos' frame-mAP and video-mAP.
    """
    config, folder = config or Config.preset(), RunFolder(out, Record)
    source = source if isinstance(source, Source) else Source(str(source))
    with TaskRun(folder, resume, overwrite, device, monitor) as run:
        trained: list[str] = []
        if stored := run.stored():
            config = config.inheriting(stored.config)
            source = stored.grouped_as_begun(source.inheriting(stored.source).absolute())
            trained = stored.videos_of(source)
        source = source.absolute()
        corpus = read_corpus(source, trained=trained)
        check_scorable(corpus)
        seed_torch(config.seed, run.device)
        record, network = _plan(config, source, corpus)
        run.check(record)
        read = functools.partial(StoredVideo, classes=corpus.classes, config=config, store=Store())
        sampler = Sampler(run.map("reading the videos", read, corpus.train), config)
        trainer = Trainer(network.to(run.device), sampler, config)
        run.start(record, trainer)
        run.fit(trainer)
        finder = Finder(network.eval(), record, None)
        # A run that had finished keeps its labeller, which training again could only lose.
        own, count = (
            labeller_folder(folder.path),
            (folder.read_results() or {}).get("training_tracks"),
        )
        if count is None and (
            count := len(tracks := _training_tracks(finder, corpus, run.monitor))
        ):
            train_labeller(tracks, corpus.classes, config.seed, own, run.device)
        if count:
            finder = replace(finder, labeller=training.load(own.path, run.device))
        evaluation = evaluate(finder, corpus, False, config.frames, run.monitor)
        run.finish(trainer, evaluation.as_json() | {"training_tracks": count})
    return evaluation


def _plan(config: Config, source: Source, corpus: Corpus) -> tuple[Record, Yowo]:
    sides = [
        (tube.boxes[:, 2:] - tube.boxes[:, :2]) / video.shape[::-1]
        for video in corpus.train
        for tube in video.tubes
    ]
    if not sides:
        raise DassError(f"{source.data}: no training video has a box")
    resnet, stages = load_resnet(config.backbone) if config.backbone else (None, RESNET_18)
    digests = {video.name: video.digest() for video in corpus.train}
    own_stages = list(stages) if config.network == LIGHT else []
    record = Record(config, source, corpus.classes, digests, own_stages)
    network = build_network(record, resnet)
    network.anchors.copy_(torch.from_numpy(fit_anchors(np.concatenate(sides), config.anchors)))
    return record, network


def _training_tracks(
    finder: Finder, corpus: Corpus, monitor: Monitor
) -> list[tuple[Track, list[int]]]:
    """The tracks that the detector finds in the training videos, each with its true labels."""
    videos = corpus.train[:: -(-sum(v.frames for v in corpus.train) // _MAX_TRACKED_FRAMES)]
    monitor.started("tracking", sum(video.frames for video in videos))
    return [
        (track, track_labels(track, video.tubes, corpus.classes))
        for video in videos
        for track in find_tracks(finder.detect(video.pictures(), monitor=monitor))
    ]
