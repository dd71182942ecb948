"""A network that trains for a number of steps on examples drawn at random."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Protocol

import torch
from torch import Tensor, nn

from dass.errors import DassError
from dass.runs.folder import Checkpoint

# An epoch is just this share of the steps.
_EPOCHS = 80
# SGD's state is stored under the parameter's name alone.
_MOMENTUM = "momentum_buffer"


class Schedule(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def seed(self) -> int: ...

    def rate_at(self, step: int) -> float: ...


class StepTrainer(ABC):
    """Draws from torch's generators; the caller forks them."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, schedule: Schedule
    ) -> None:
        self.network, self.optimizer, self.schedule = network, optimizer, schedule
        self.epochs, self.parameters = (
            min(_EPOCHS, schedule.steps),
            dict(network.named_parameters()),
        )
        self.losses: list[float] = []

    @abstractmethod
    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        """Each step's, computed when it is asked for."""

    def steps_in(self, epochs: int) -> int:
        return epochs * self.schedule.steps // self.epochs

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        steps, losses = range(*(self.steps_in(len(self.losses) + n) for n in (0, 1))), []
        self.network.train()
        with closing(self.losses_of(steps)) as coming:
            for step in steps:
                torch.manual_seed(self.schedule.seed * self.schedule.steps + step)
                self.optimizer.param_groups[0]["lr"] = self.schedule.rate_at(step)
                self.optimizer.zero_grad()
                (loss := next(coming)).backward()
                self.optimizer.step()
                losses.append(loss.detach())
                after_step()
        if not all(parameter.isfinite().all() for parameter in self.parameters.values()):
            raise DassError(f"the weights became NaN by step {steps.stop}; lower --learning-rate")
        self.losses.append(float(torch.stack(losses).mean()))

    def curves(self, epoch: int) -> dict[str, float]:
        rate = self.schedule.rate_at(self.steps_in(epoch) - 1)
        return {"train/loss": self.losses[epoch - 1], "train/learning_rate": rate}

    def checkpoint(self) -> Checkpoint:
        state: dict[str, Tensor] = {
            name if key == _MOMENTUM else f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        return Checkpoint(self.losses, self.network.state_dict(), state, {})

    def restore(self, checkpoint: Checkpoint) -> None:
        self.network.load_state_dict(checkpoint.model)
        self.losses = checkpoint.losses
        self.optimizer.state.clear()
        for path, value in checkpoint.optimizer.items():
            name, _, key = path.partition("/")
            parameter = self.parameters[name]
            # Fused optimisers take the state to be laid out like its parameter.
            like = parameter if value.dim() else value.to(parameter.device)
            self.optimizer.state[parameter][key or _MOMENTUM] = torch.empty_like(like).copy_(value)

    def snapshot(self) -> Callable[[], None]:
        now = copy.deepcopy(self.checkpoint())
        return lambda: self.restore(now)
