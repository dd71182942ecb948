"""From a data set to a finished run of 2D-TAN or S-2D-TAN."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from dass.devices import seed_torch
from dass.moments import baseline
from dass.moments.config import DETECTOR, Config, Source
from dass.moments.corpus import Corpus, read_corpus
from dass.moments.evaluation import Evaluation, evaluate
from dass.moments.finder import Finder
from dass.moments.networks import Detector, Grounder
from dass.moments.record import Record, build_network
from dass.moments.text import SentenceEncoder, read_glove, words_of
from dass.moments.trainer import Trainer
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.loop import TaskRun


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
        resume: Whether to continue the run in `out` from its last checkpoint.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.

    Returns:
        The test videos' `scores`, and the `baseline`'s.
    """
    config, folder = config or Config.preset(), RunFolder(out, Record)
    source = (source if isinstance(source, Source) else Source(str(source))).absolute()
    with TaskRun(folder, resume, overwrite, device, monitor) as run:
        corpus = read_corpus(source, config.model)
        seed_torch(config.seed, run.device)
        record, network = _plan(config, source, corpus)
        trainer = Trainer(network.to(run.device), record, corpus.train)
        run.start(record, trainer, corpus.labelled)
        run.fit(trainer)
        evaluation = evaluate(Finder(network.eval(), record, config.epochs), corpus, run.monitor)
        blind = baseline.scores(corpus, config, network.video.shares)
        evaluation = replace(evaluation, baseline=blind)
        run.finish(trainer, evaluation.as_json())
    return evaluation


def _plan(config: Config, source: Source, corpus: Corpus) -> tuple[Record, Grounder | Detector]:
    said = [str(truth.label) for video in corpus.train for truth in video.truths]
    classes, vocabulary, vectors, encoder = list[str](), list[str](), None, None
    if config.model == DETECTOR:
        classes = sorted(set(said))
    elif config.text_encoder:
        encoder = SentenceEncoder(config.text_encoder, config.width)
        config = replace(config, text_encoder=encoder.pinned.name)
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
