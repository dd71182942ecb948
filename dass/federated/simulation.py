"""Splits one data set among sites, which then take turns in this process."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

import numpy as np
import torch
from flwr.app import DEFAULT_TTL, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_INTERVAL_INF

from dass.data.dataset import PlainDataSet
from dass.data.options import ReadOptions
from dass.devices import choose_device
from dass.errors import DassError
from dass.federated.config import Config
from dass.federated.fleet import LinkGrid
from dass.federated.frames import FrameRun, Videos
from dass.federated.images.data import holds_images, read_images
from dass.federated.images.run import ImageRecord, ImageRun
from dass.federated.network import check_buildable
from dass.federated.rounds import PARTITION, Run, Scored, Sites, as_resumed, run_rounds
from dass.federated.site import Site, answer, site_app
from dass.federated.site_data import SiteData
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.record import SegmentationFolder
from dass.runs.resume import stored_inputs


class LocalGrid(LinkGrid):
    """Each app answers as soon as its message is sent. Flower's own simulation needs Ray."""

    def __init__(self, apps: Iterable[ClientApp]) -> None:
        super().__init__()
        self.apps = {self.add_node(uuid4().bytes): app for app in apps}
        for node in self.apps:
            self.state.activate_node(node, HEARTBEAT_INTERVAL_INF)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = super().push_messages(messages)
        for node, app in self.apps.items():
            for message in self.state.get_message_ins(node, limit=None):
                reply = answer(app, message)
                reply.metadata.__dict__["_message_id"] = str(uuid4())
                self.state.store_message_res(reply)
        return identifiers


def deal_classes(classes: int, sites: int, each: int | None, seed: int) -> list[list[int]]:
    """Each site's classes. Without `each`, a class repeats only if sites outnumber classes."""
    if each is not None and not classes / sites <= each <= classes:
        least = -(-classes // sites)
        raise DassError(f"classes_per_site must lie in {least} to {classes}, not {each}")
    order = np.random.default_rng([seed, 1]).permutation(classes)
    dealt = np.resize(order, sites * each if each else max(classes, sites))
    return [sorted(part.tolist()) for part in np.array_split(dealt, sites)]


def deal_examples(examples: int, sites: int, seed: int) -> list[list[int]]:
    order = np.random.default_rng([seed, 2]).permutation(examples)
    return [sorted(part.tolist()) for part in np.array_split(order, sites)]


def simulate(
    data: Path | str,
    out: Path | str,
    config: Config | None = None,
    *,
    sites: int | None = None,
    classes_per_site: int | None = None,
    alone: int | None = None,
    split: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Scored:
    """Divides a data set among sites, and federates them in this process.

    Each site gets a share of the training examples, and sees the labels of only some classes.

    Args:
        data: The folder of a fully labelled data set, of videos or images.
        out: The run folder to write.
        config: The method, the model and its training. By default `Config()`.
        sites: The number of sites. By default 4.
        classes_per_site: How many classes each site labels. By default each class has one site.
        alone: The number of one site, from 1, to train without the others as a baseline.
        split: Which split's train and test lists to use. By default 1.
        resume: Whether to continue the run in `out` from its last finished round. Settings that
            you leave out keep the run's own values.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.
        **options: Keywords of `ReadOptions`, for reading the data set.

    Returns:
        The scores on the test data, which keeps all its labels.
    """
    root, where, monitor = Path(data), choose_device(device), monitor or Monitor()
    given = {"sites": sites, "classes_per_site": classes_per_site, "alone": alone, "split": split}
    config, options = as_resumed(config or Config(), out, resume, given | options)
    config, split = config.resolved(holds_images(root)), options.pop("split", 1)
    partition = {name: options.pop(name, default) for name, default in PARTITION.items()}
    sites, classes_per_site, alone = cast(tuple[int, Any, Any], partition.values())
    if sites < 1 or alone not in (None, *range(1, sites + 1)):
        raise DassError(
            f"sites must be 1 or more, and alone from 1 to sites, not {sites} and {alone}"
        )
    folder = RunFolder(out, ImageRecord) if config.takes_images else SegmentationFolder(out)
    folder.check_request(resume=resume, overwrite=overwrite)

    run: Run
    site_data: list[SiteData]
    if isinstance(folder, SegmentationFolder):
        additions = stored_inputs(folder.resumable_record()).get("additions") if resume else None
        videos = PlainDataSet(root, ReadOptions(**options), [split], additions=additions).split(
            split
        )
        videos.classes.background(videos.data.options.background)
        run = FrameRun(folder, videos.classes.names, where, videos, split, partition)
        shares = deal_examples(len(videos.train), sites, config.seed)
        site_data = [Videos(videos.data, [videos.train[n] for n in share]) for share in shares]
    else:
        train, test = read_images(root, "train"), read_images(root, "test")
        test.refuse_seen(digest := train.digest())
        run = ImageRun(folder, train.names, where, test, digest, partition)
        shares = deal_examples(len(train), sites, config.seed)
        site_data = [replace(train, pixels=train.pixels[s], labels=train.labels[s]) for s in shares]
    if not all(shares):
        raise DassError(f"{root}: has {sum(map(len, shares))} training examples for {sites} sites")

    check_buildable(config, run.classes)
    classes = deal_classes(len(run.classes), sites, classes_per_site, config.seed)
    members = [
        Site(f"{number:0{len(str(sites))}}", own_data, [run.classes[c] for c in own], [], where)
        for number, (own_data, own) in enumerate(zip(site_data, classes, strict=True), start=1)
        if alone in (None, number)
    ]
    if isinstance(folder, SegmentationFolder):
        for message in videos.data.save():
            monitor.noted(message)
    grid = LocalGrid(site_app(site, Monitor()) for site in members)
    everyone = Sites(grid, len(members), {}, DEFAULT_TTL)
    scored = run_rounds(config, run, everyone, monitor, resume=resume, overwrite=overwrite)
    assert scored is not None
    return scored
