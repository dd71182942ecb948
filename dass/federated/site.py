"""A site's local training, and the Flower app whose replies are all that leaves the site."""

import time
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from dass.data.classes import ClassNames
from dass.devices import exclusive_generators, seeded
from dass.errors import DassError
from dass.federated import messages
from dass.federated.config import FEDAVG, Plan
from dass.federated.contrast import RegionBank, find_regions, pseudo_labels
from dass.federated.messages import note_of, pack, tensors_of
from dass.federated.network import Network
from dass.federated.site_data import SiteData
from dass.inference.inputs import Normalization
from dass.models.partial_loss import as_mask
from dass.progress import Monitor
from dass.runs.optimizers import FlatAdam
from dass.training.batches import Batch
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


class Site:
    """A site's data and classes. Labels neither `labelled` nor `ignored` mean "unlabelled"."""

    def __init__(
        self,
        name: str,
        data: SiteData,
        labelled: Sequence[str],
        ignored: Sequence[str],
        device: torch.device,
    ) -> None:
        self.name, self.data, self.device = name, data, device
        self.labelled, self.ignored = list(labelled), list(ignored)
        self._trainer: LocalTrainer | None = None
        self._key: object = None

    def trainer(self, plan: Plan, normalization: Normalization) -> "LocalTrainer":
        """Returns the cached trainer, or a new one if the server has started another run."""
        key = plan, {name: values.tolist() for name, values in normalization.items()}
        if self._trainer is None or key != self._key:
            self._trainer, self._key = LocalTrainer(self, plan, normalization), key
        return self._trainer

    def label_table(self, classes: Sequence[str]) -> list[int]:
        """Maps the site's labels to indices of `classes`. `len(classes)` means unlabelled."""
        known, table = ClassNames(classes, ""), []
        for name in self.data.names:
            index = known.find(name) if name in self.labelled else len(classes)
            if index is None:
                raise DassError(f"the class {name!r} is not one of the server's")
            table.append(IGNORED_LABEL if name in self.ignored else index)
        return table


class LocalTrainer:
    """Trains one round at a time. No state carries over, so a restarted site loses nothing."""

    def __init__(self, site: Site, plan: Plan, normalization: Normalization) -> None:
        self.config, self.recipe = plan.config, plan.config.recipe()
        self.classes = len(plan.classes)
        table = site.label_table(plan.classes)
        own = [plan.classes[index] for index in table if 0 <= index < self.classes]
        self.labelled = as_mask([own], plan.classes)[0].to(site.device)
        # FedAvg marks every class as labelled, which makes BackCE skip the unlabelled frames.
        assumed = self.labelled | (self.config.method == FEDAVG)
        self.loader = site.data.loader(plan, np.array(table), assumed, normalization)
        self.network = Network(plan).to(site.device)
        trainable = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = FlatAdam([trainable], self.recipe.learning_rate, self.recipe.weight_decay)
        self.optimizer.flatten_stacks(self.network)
        self.reset_optimizer = self.optimizer.snapshot()

    def train(self, weights: Mapping[str, Tensor], number: int, name: str) -> float:
        """Trains round `number` from the global `weights` as site `name`. Returns the mean loss."""
        self.reset_optimizer()
        self.network.load_state_dict(weights)
        warms_up = number <= self.recipe.warmup_epochs
        self.optimizer.set_rates([self.recipe.learning_rate / (4 if warms_up else 1)])
        seed = [self.config.seed, number, zlib.crc32(name.encode())]
        seeded(seed, self.labelled.device)
        bank, pseudo = None, list[Tensor]()
        if self.network.embedder is not None and number > 1:
            bank, pseudo = self._embed_data()
        self.network.train()
        losses = []
        for epoch in range(1, self.config.local_epochs + 1):
            for batch, batch_pseudo in self.loader.shuffled([*seed, epoch], pseudo):
                self.optimizer.zero_grad()
                loss = self._loss(batch, batch_pseudo, bank)
                loss.backward()
                self.optimizer.step()
                losses.append(loss.detach())
        return float(torch.stack(losses).mean())

    @torch.no_grad()
    def _embed_data(self) -> tuple[RegionBank, list[Tensor]]:
        """Runs the global model to get the region bank and each example's pseudo-labels."""
        self.network.eval()
        parts, pseudo = [], list[Tensor]()
        for features, labels, lengths in self.loader.in_order():
            output, hidden = self.network(features, lengths)
            guessed = pseudo_labels(output.logits, labels, self.labelled)
            known = _on_grid_of(hidden, labels.where(labels < self.classes, guessed))
            parts.append(find_regions(self.network.embed(hidden), known, self.classes))
            pseudo += guessed.unbind()
        return RegionBank(parts, self.classes), pseudo

    def _loss(self, batch: Batch, batch_pseudo: Tensor | None, bank: RegionBank | None) -> Tensor:
        output, hidden = self.network(batch.features, batch.lengths)
        loss = self.loader.loss(output, batch.labels)
        if bank is None or batch_pseudo is None:
            return loss
        rows = hidden.flatten(0, -2)
        for labels in (batch.labels, batch_pseudo):
            labels = _on_grid_of(hidden, labels).flatten()
            places = bank.draw(labels)
            embeddings = self.network.embed(rows.index_select(0, places))
            loss = loss + self.config.contrast_weight * bank.contrast(embeddings, labels[places])
        return loss


def _on_grid_of(hidden: Tensor, labels: Tensor) -> Tensor:
    if labels.shape == hidden.shape[:-1]:
        return labels
    resized = F.interpolate(labels[:, None].float(), hidden.shape[1:-1], mode="nearest-exact")
    return resized[:, 0].long()


def site_app(site: Site, monitor: Monitor) -> ClientApp:
    app = ClientApp()

    @app.query("greeting")
    def introduce(message: Message, context: Context) -> Message:
        data, config = site.data, note_of(message, messages.Greeting).config
        stats, schema = data.channel_stats(config), data.schema.without_paths()
        note = messages.Introduction(
            site.name, site.labelled, schema, len(data), stats.frames if stats else 0
        )
        arrays = {"mean": stats.mean, "variance": stats.variance} if stats else {}
        content = pack(note, moments={k: torch.from_numpy(v) for k, v in arrays.items()})
        return Message(content, reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        task, weights = note_of(message, messages.Assignment), tensors_of(message, "weights")
        with exclusive_generators(site.device):
            trainer = site.trainer(task.plan, tensors_of(message, "normalization"))
            start = time.perf_counter()
            loss = trainer.train(weights, task.number, task.name)
            seconds = time.perf_counter() - start
        monitor.noted(f"round {task.number}/{task.plan.config.rounds}  loss {loss:.3f}")
        metrics = {messages.EXAMPLES: len(site.data), "loss": loss, "seconds": seconds}
        note = messages.Update(task.plan.classes)
        return Message(pack(note, metrics, weights=trainer.network.state_dict()), reply_to=message)

    @app.query("farewell")
    def leave(message: Message, context: Context) -> Message:
        return Message(RecordDict(), reply_to=message)

    return app


def answer(app: ClientApp, message: Message) -> Message:
    metadata = message.metadata
    return app(message, Context(metadata.run_id, metadata.dst_node_id, {}, RecordDict(), {}))
