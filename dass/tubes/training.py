"""From a data set to a finished run: the detector, and then the labeller of its tracks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dass import training
from dass.devices import choose_device, forked_generators
from dass.errors import DassError
from dass.files import write_json
from dass.progress import Monitor
from dass.runs.loop import run_epochs
from dass.tubes.anchors import fit_anchors
from dass.tubes.config import LIGHT, Config, Source
from dass.tubes.corpus import Corpus, read_corpus
from dass.tubes.evaluation import Evaluation, check_scorable, evaluate
from dass.tubes.finder import Finder
from dass.tubes.labelling import track_labels, train_labeller
from dass.tubes.light_backbones import RESNET_18, load_resnet
from dass.tubes.network import Yowo
from dass.tubes.record import Record, build_network, labeller_folder, run_folder
from dass.tubes.sampling import Sampler, StoredVideo
from dass.tubes.tracking import Track, find_tracks
from dass.tubes.trainer import Trainer
from dass.video.store import Store

# The labeller is small, and detecting every frame of a large data set takes hours.
_MAX_TRACKED_FRAMES = 100_000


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
    """Trains, then scores the last step without the bank. Bad input changes nothing on disk."""
    config, monitor, folder = config or Config.preset(), monitor or Monitor(), run_folder(out)
    source = (source if isinstance(source, Source) else Source(str(source))).absolute()
    where = choose_device(device)
    folder.check_request(resume=resume, overwrite=overwrite)
    corpus = read_corpus(source)
    check_scorable(corpus)
    with forked_generators(where):
        torch.manual_seed(config.seed)
        record, network = _plan(config, source, corpus)
        if resume:
            folder.check_resumable(record)  # before the slow part
        trainer = Trainer(network.to(where), _sampler(corpus, config, monitor), config)
        with folder.training(record, resume=resume, overwrite=overwrite) as checkpoint:
            if checkpoint:
                trainer.restore(checkpoint)
            monitor.started("training", config.steps - trainer.steps_in(len(trainer.losses)))
            run_epochs(trainer, trainer.epochs, folder, lambda: monitor.advanced(1))
            finder = Finder(network.eval(), record, None)
            if tracks := _training_tracks(finder, corpus, monitor):
                own = labeller_folder(folder.path)
                train_labeller(tracks, corpus.classes, config.seed, own, where)
                finder = replace(finder, labeller=training.load(own.path, where))
            evaluation = evaluate(finder, corpus, False, config.frames, monitor)
            details = {"losses": trainer.losses, "training_tracks": len(tracks)}
            write_json(folder.results, evaluation.as_json() | details)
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


def _sampler(corpus: Corpus, config: Config, monitor: Monitor) -> Sampler:
    store, videos, pool = Store(), [], ThreadPoolExecutor(torch.get_num_threads())
    monitor.started("reading the videos", len(corpus.train))
    try:
        for video in pool.map(
            lambda v: StoredVideo(v, corpus.classes, config, store), corpus.train
        ):
            videos.append(video)
            monitor.advanced(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return Sampler(videos, config)


def _training_tracks(
    finder: Finder, corpus: Corpus, monitor: Monitor
) -> list[tuple[Track, list[int]]]:
    """The detector's own, each with its true labels."""
    videos = corpus.train[:: -(-sum(v.frames for v in corpus.train) // _MAX_TRACKED_FRAMES)]
    monitor.started("tracking", sum(video.frames for video in videos))
    return [
        (track, track_labels(track, video.tubes, corpus.classes))
        for video in videos
        for track in find_tracks(finder.detect(video.pictures(), monitor=monitor))
    ]
