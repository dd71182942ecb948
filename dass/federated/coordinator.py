"""Trains the global model, a round at a time."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Message
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from dass.devices import exclusive_generators
from dass.errors import DassError
from dass.federated import messages
from dass.federated.config import Plan
from dass.federated.network import Network
from dass.federated.roster import Member, Roster
from dass.inference.inputs import Normalization
from dass.progress import Monitor
from dass.runs.folder import Checkpoint
from dass.runs.optimizers import WeightAverage
from dass.runs.trainer import BaseTrainer

_EMBEDDER, _MOVE = "embedder.", "move."
# A round that got no update is repeated, but a site may be too slow for it only this often.
_MOST_MISSES = 3


class Coordinator(BaseTrainer):
    """The server's trainer, whose epochs are rounds."""

    def __init__(
        self,
        plan: Plan,
        normalization: Normalization,
        roster: Roster,
        round_seconds: float,
        monitor: Monitor,
    ) -> None:
        super().__init__(plan.config.rounds)
        self.plan, self.normalization, self.roster = plan, normalization, roster
        self.round_seconds, self.monitor, self.strategy = round_seconds, monitor, FedAvg()
        with exclusive_generators():
            torch.default_generator.manual_seed(plan.config.seed)
            self.network = Network(plan)
        self.average = WeightAverage(self.network.model.state_dict().values())
        self.moves = {name: torch.zeros_like(w) for name, w in self.network.state_dict().items()}
        # Timings and rejections of the rounds since the start, or since the last resume.
        self.history: list[dict[str, Any]] = []

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        number, updates, rejected = len(self.losses) + 1, dict[str, Message](), dict[str, str]()
        misses = Counter[str]()
        while not updates:
            members = [member for member in self.roster.gather(1) if member.name not in rejected]
            if not members:
                name, cause = next(iter(rejected.items()))
                raise DassError(f"round {number} got no valid update; from site {name}, {cause}")
            start = time.perf_counter()
            updates = self._collect(self._choose(members, number), number, rejected, misses)
        arrays, metrics = self.strategy.aggregate_train(number, list(updates.values()))
        assert arrays is not None and metrics is not None
        self._move_to(messages.unflattened(arrays, {k: v.shape for k, v in self.moves.items()}))
        self.average.add(number)
        self.losses.append(float(np.asarray(metrics["loss"])))
        local = {name: update.content["metrics"]["seconds"] for name, update in updates.items()}
        seconds = time.perf_counter() - start
        self.history.append(
            {"round": number, "seconds": seconds, "local_seconds": local, "rejected": rejected}
        )
        after_step()

    def _move_to(self, mean: Mapping[str, Tensor]) -> None:
        """Sets the weights to the sites' mean plus the server's momentum, as FedAvgM does."""
        for name, weights in self.network.state_dict().items():
            moved = mean[name].add(self.moves[name], alpha=self.plan.config.server_momentum)
            self.moves[name] = moved - weights
            weights.copy_(moved)

    def _choose(self, members: list[Member], number: int) -> list[Member]:
        config = self.plan.config
        order = np.random.default_rng([config.seed, number]).permutation(len(members))
        return [members[index] for index in sorted(order[: config.sites_per_round])]

    def _collect(
        self, members: list[Member], number: int, rejected: dict[str, str], misses: Counter[str]
    ) -> dict[str, Message]:
        """The valid updates, by site name. The others' faults are added to `rejected`."""
        weights, updates = self.network.state_dict(), {}
        contents = {
            member.node: messages.pack(
                messages.Assignment(self.plan, number, member.name),
                weights=weights,
                normalization=self.normalization,
            )
            for member in members
        }
        replies = self.roster.ask(messages.ROUND, contents, self.round_seconds)
        for member in members:
            reply = replies.get(member.node)
            if reply is None or reply.has_error():
                self.monitor.failed(f"round {number}: site {member.name} is gone, or too slow")
                self.roster.drop(member)
                misses[member.name] += reply is None
                if misses[member.name] == _MOST_MISSES:
                    rejected[member.name] = (
                        f"none came within {self.round_seconds:g} seconds in {_MOST_MISSES} tries; "
                        "raise --round-seconds, and pass --resume"
                    )
                continue
            try:
                messages.check_update(reply, self.plan, weights, member.examples)
                updates[member.name] = reply
            except DassError as error:
                rejected[member.name] = str(error)
                self.monitor.failed(
                    f"round {number}: the update of site {member.name} is rejected: {error}"
                )
        return updates

    def checkpoint(self) -> Checkpoint:
        """The embedding head serves training alone, so it is kept with the optimiser's state."""
        model, embedder, average = self.network.model, self.network.embedder, dict[str, Tensor]()
        if self.plan.config.recipe().average:
            with self.average.in_the_model():
                average = {name: value.clone() for name, value in model.state_dict().items()}
        state = {_MOVE + name: move for name, move in self.moves.items()}
        state |= embedder.state_dict(prefix=_EMBEDDER) if embedder else {}
        return Checkpoint(
            self.losses, model.state_dict(), state, self.normalization, {}, [], average
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        weights = {f"model.{name}": value for name, value in checkpoint.model.items()}
        weights |= {k: v for k, v in checkpoint.optimizer.items() if k.startswith(_EMBEDDER)}
        self.network.load_state_dict(weights)
        with self.average.in_the_model():
            self.network.model.load_state_dict(checkpoint.average or checkpoint.model)
        self.moves = {name: checkpoint.optimizer[_MOVE + name] for name in self.moves}
        self.losses, self.normalization = checkpoint.losses, checkpoint.normalization
