"""A site: its own data, and a round of training on it."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dass.data.classes import ClassNames
from dass.devices import seeded
from dass.errors import DassError
from dass.federated.config import FEDAVG, Plan
from dass.federated.contrast import RegionBank, find_regions, pseudo_labels
from dass.federated.network import Network
from dass.federated.site_data import SiteData
from dass.inference.normalization import Normalization
from dass.models.partial_loss import as_mask
from dass.runs.optimizers import FlatAdam
from dass.training.batches import Batch
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


class Site:
    """Its labels other than the `labelled` and the `ignored` mean "none of the labelled"."""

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
        """Made anew only if the server comes back with another run."""
        key = plan, {name: values.tolist() for name, values in normalization.items()}
        if self._trainer is None or key != self._key:
            self._trainer, self._key = LocalTrainer(self, plan, normalization), key
        return self._trainer

    def label_table(self, classes: Sequence[str]) -> list[int]:
        known, table = ClassNames(classes, ""), []
        for name in self.data.names:
            index = known.find(name) if name in self.labelled else len(classes)
            if index is None:
                raise DassError(f"the class {name!r} is not one of the server's")
            table.append(IGNORED_LABEL if name in self.ignored else index)
        return table


class LocalTrainer:
    """A round depends on its arguments alone, so a site that restarts has lost nothing."""

    def __init__(self, site: Site, plan: Plan, normalization: Normalization) -> None:
        self.config, self.recipe, self.classes = (
            plan.config,
            plan.config.recipe(),
            len(plan.classes),
        )
        table = site.label_table(plan.classes)
        own = [plan.classes[index] for index in table if 0 <= index < self.classes]
        self.labelled = as_mask([own], plan.classes)[0].to(site.device)
        # With every class taken for labelled, BackCE skips the rest, as cross-entropy does.
        assumed = self.labelled | (self.config.method == FEDAVG)
        self.loader = site.data.loader(plan, np.array(table), assumed, normalization, site.device)
        self.network = Network(plan).to(site.device)
        trainable = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = FlatAdam([trainable], self.recipe.learning_rate, self.recipe.weight_decay)
        self.optimizer.join_stacks(self.network)
        self.reset_optimizer = self.optimizer.snapshot()

    def train(self, weights: Mapping[str, Tensor], number: int, name: str) -> float:
        """Round `number` from the global `weights`, as the site `name`. Returns the mean loss."""
        self.reset_optimizer()
        self.network.load_state_dict(weights)
        warms_up = number <= self.recipe.warmup_epochs
        self.optimizer.set_rates([self.recipe.learning_rate / (4 if warms_up else 1)])
        seed = [self.config.seed, number, zlib.crc32(name.encode())]
        seeded(seed, self.labelled.device)
        bank, guesses = None, list[Tensor]()
        if self.network.embedder is not None and number > 1:
            bank, guesses = self._survey()
        self.network.train()
        losses = []
        for epoch in range(1, self.config.local_epochs + 1):
            for batch, guessed in self.loader.shuffled([*seed, epoch], guesses):
                self.optimizer.zero_grad()
                loss = self._loss(batch, guessed, bank)
                loss.backward()
                self.optimizer.step()
                losses.append(loss.detach())
        return float(torch.stack(losses).mean())

    @torch.no_grad()
    def _survey(self) -> tuple[RegionBank, list[Tensor]]:
        """The global model's regions, and its pseudo-labels for each example."""
        self.network.eval()
        parts, guesses = [], list[Tensor]()
        for features, labels, lengths in self.loader.in_order():
            output, hidden = self.network(features, lengths)
            guessed = pseudo_labels(output.logits, labels, self.labelled)
            known = _on_grid_of(hidden, labels.where(labels < self.classes, guessed))
            parts.append(find_regions(self.network.embed(hidden), known, self.classes))
            guesses += guessed.unbind()
        return RegionBank(parts, self.classes), guesses

    def _loss(self, batch: Batch, guessed: Tensor | None, bank: RegionBank | None) -> Tensor:
        output, hidden = self.network(batch.features, batch.lengths)
        loss = self.loader.loss(output, batch.labels)
        if bank is None or guessed is None:
            return loss
        rows = hidden.flatten(0, -2)
        for labels in (batch.labels, guessed):
            labels = _on_grid_of(hidden, labels).flatten()
            places = bank.draw(labels)
            embeddings = self.network.embed(rows.index_select(0, places))
            loss = loss + self.config.contrast_weight * bank.contrast(embeddings, labels[places])
        return loss


def _on_grid_of(hidden: Tensor, labels: Tensor) -> Tensor:
    if labels.shape == hidden.shape[:-1]:
        return labels
    return F.interpolate(labels[:, None].float(), hidden.shape[1:-1], mode="nearest-exact")[
        :, 0
    ].long()
