"""What the epoch loop trains: a model with its optimiser, which a checkpoint can restore."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from dass.devices import seed_torch
from dass.errors import DassError
from dass.runs.folder import Checkpoint
from dass.runs.optimizers import FlatAdam, TorchOptimizer

# A schedule in steps is divided into this many epochs, for checkpoints and logs.
_EPOCHS_OF_A_SCHEDULE = 80


class BaseTrainer(ABC):
    """Trainers seed and draw from torch's generators, which the caller forks."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs
        self.losses: list[float] = []  # the mean loss of each finished epoch

    def steps_in(self, epochs: int) -> int:
        """The number of steps in the first `epochs` epochs."""
        return epochs

    def prepare(self) -> None:  # noqa: B027
        """Called after any `restore`, and before the first epoch."""

    @abstractmethod
    def run_epoch(self, after_step: Callable[[], None]) -> None: ...

    def curves(self, epoch: int) -> dict[str, float]:
        """The values to log for a finished epoch, counted from 1."""
        return {"train/loss": self.losses[epoch - 1]}

    @abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None: ...

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes all training from now on."""
        now = copy.deepcopy(self.checkpoint())
        return lambda: self.restore(now)


Optimizer = TypeVar("Optimizer", FlatAdam, TorchOptimizer)


class NetworkTrainer(BaseTrainer, Generic[Optimizer]):
    """Trains one network by gradient descent."""

    # If set, longer gradients are scaled down to this norm.
    max_gradient_norm: float | None = None

    def __init__(self, network: nn.Module, optimizer: Optimizer, epochs: int) -> None:
        super().__init__(epochs)
        self.network, self.device = network, next(network.parameters()).device
        self.optimizer: Optimizer = optimizer
        self.names: dict[Tensor, str] = {p: name for name, p in network.named_parameters()}

    @abstractmethod
    def step_losses(self, epoch: int) -> Generator[Tensor, None, None]:
        """Yields each step's loss. The optimiser takes its step before the next is asked for."""

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        epoch, losses = len(self.losses) + 1, []
        self.network.train()
        with closing(self.step_losses(epoch)) as coming:
            for loss in coming:
                loss.backward()
                if self.max_gradient_norm:
                    nn.utils.clip_grad_norm_(self.names, self.max_gradient_norm)
                self.optimizer.step()
                self.optimizer.zero_grad()
                losses.append(loss.detach())
                after_step()
        check_finite(self.names, f"by step {self.steps_in(epoch)}")
        self.losses.append(float(torch.stack(losses).mean()))

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.losses, self.network.state_dict(), self.optimizer.state(self.names))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.network.load_state_dict(checkpoint.model)
        self.optimizer.restore(checkpoint.optimizer, self.names)
        self.losses = checkpoint.losses


def check_finite(weights: Iterable[Tensor], when: str, prefix: str = "") -> None:
    """The last step's gradient shows in no loss, so this keeps NaN out of the checkpoint."""
    if not all(tensor.abs().max().isfinite() for tensor in weights):
        raise DassError(f"{prefix}the weights became NaN {when}; try a lower --learning-rate")


class Schedule(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def seed(self) -> int: ...

    def rate_at(self, step: int) -> float: ...


class StepTrainer(NetworkTrainer[TorchOptimizer]):
    """Trains for a set number of steps, on examples that are drawn at random."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, schedule: Schedule
    ) -> None:
        epochs = min(_EPOCHS_OF_A_SCHEDULE, schedule.steps)
        super().__init__(network, TorchOptimizer(optimizer), epochs)
        self.schedule = schedule

    @abstractmethod
    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        """Yields each step's loss, computing it only when it is asked for."""

    def steps_in(self, epochs: int) -> int:
        return epochs * self.schedule.steps // self.epochs

    def step_losses(self, epoch: int) -> Generator[Tensor, None, None]:
        steps = range(self.steps_in(epoch - 1), self.steps_in(epoch))
        with closing(self.losses_of(steps)) as coming:
            for step in steps:
                seed_torch(self.schedule.seed * self.schedule.steps + step, self.device)
                self.optimizer.set_rates([self.schedule.rate_at(step)])
                yield next(coming)

    def curves(self, epoch: int) -> dict[str, float]:
        rate = self.schedule.rate_at(self.steps_in(epoch) - 1)
        return super().curves(epoch) | {"train/learning_rate": rate}
