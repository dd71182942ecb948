"""From a data set to a finished run of 2D-TAN or S-2D-TAN."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from dass.devices import choose_device, forked_generators
from dass.files import write_json
from dass.moments import baseline
from dass.moments.config import DETECTOR, Config, Source
from dass.moments.corpus import Corpus, read_corpus
from dass.moments.evaluation import Evaluation, evaluate
from dass.moments.finder import Finder
from dass.moments.networks import Detector, Grounder
from dass.moments.record import Record, build_network, run_folder
from dass.moments.text import SentenceEncoder, read_glove, words_of
from dass.moments.trainer import Trainer
from dass.progress import Monitor
from dass.runs.loop import run_epochs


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
    """Trains, then scores the last epoch beside the baseline. Bad input changes nothing on disk."""
    config, monitor, folder = config or Config.preset(), monitor or Monitor(), run_folder(out)
    source = (source if isinstance(source, Source) else Source(str(source))).absolute()
    where = choose_device(device)
    folder.check_request(resume=resume, overwrite=overwrite)
    corpus = read_corpus(source, config.model)
    with forked_generators(where):
        torch.manual_seed(config.seed)
        record, network = _plan(config, source, corpus)
        trainer = Trainer(network.to(where), record, corpus.train)
        with folder.training(record, resume=resume, overwrite=overwrite) as checkpoint:
            if checkpoint:
                trainer.restore(checkpoint, folder)
            for message in corpus.labelled.save() if corpus.labelled else []:
                monitor.noted(message)
            left = config.epochs - len(trainer.losses)
            monitor.started("training", left * trainer.steps_per_epoch)
            run_epochs(trainer, config.epochs, folder, lambda: monitor.advanced(1))
            evaluation = evaluate(Finder(network.eval(), record, config.epochs), corpus, monitor)
            evaluation = replace(
                evaluation, baseline=baseline.scores(corpus, config, network.video.shares)
            )
            write_json(folder.results, evaluation.as_json() | {"losses": trainer.losses})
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
