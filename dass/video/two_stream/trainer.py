"""Both networks and their optimiser, a part of the steps at a time."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch
from torch import Tensor

from dass.errors import DassError
from dass.training.run_folder import Checkpoint
from dass.video.backbone import channels_first
from dass.video.pipeline import ahead
from dass.video.two_stream.config import Config
from dass.video.two_stream.network import TwoStream, multi_task_loss
from dass.video.two_stream.sampling import Class, draw_batch

# Clips are drawn at random, so an epoch is just this share of the steps.
_EPOCHS = 80


class Trainer:
    """Draws from torch's generators; the caller forks them."""

    def __init__(self, network: TwoStream, classes: list[Class], config: Config) -> None:
        self.network, self.classes, self.config = network, classes, config
        self.epochs, self.parameters = min(_EPOCHS, config.steps), dict(network.named_parameters())
        self.optimizer = torch.optim.SGD(
            self.parameters.values(), momentum=0.9, weight_decay=config.weight_decay
        )
        self.losses: list[float] = []

    def steps_in(self, epochs: int) -> int:
        return epochs * self.config.steps // self.epochs

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        config, device = self.config, next(self.network.train().parameters()).device
        steps, losses = range(*(self.steps_in(len(self.losses) + n) for n in (0, 1))), []
        with (
            # On a CPU the cores are the networks'.
            ThreadPoolExecutor(torch.get_num_threads() if device.type == "cuda" else 1) as pool,
            closing(ahead(draw_batch(self.classes, config, n, pool.map) for n in steps)) as batches,
        ):
            for step, (batch, chosen) in zip(steps, batches, strict=True):
                torch.manual_seed(config.seed * config.steps + step)
                self.optimizer.param_groups[0]["lr"] = config.rate_at(step)
                tasks, labels = torch.tensor([each[:2] for each in chosen], device=device).T
                logits = self.network(*(channels_first(x, device) for x in batch))
                loss = multi_task_loss(logits, tasks, labels)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                losses.append(loss.detach())
                after_step()
        if not all(parameter.isfinite().all() for parameter in self.parameters.values()):
            raise DassError(f"the weights became NaN by step {steps.stop}; lower --learning-rate")
        self.losses.append(float(torch.stack(losses).mean()))

    def curves(self, epoch: int) -> dict[str, float]:
        rate = self.config.rate_at(self.steps_in(epoch) - 1)
        return {"train/loss": self.losses[epoch - 1], "train/learning_rate": rate}

    def checkpoint(self) -> Checkpoint:
        momentum: dict[str, Tensor] = {
            name: self.optimizer.state[parameter]["momentum_buffer"]
            for name, parameter in self.parameters.items()
            if self.optimizer.state.get(parameter)
        }
        return Checkpoint(self.losses, self.network.state_dict(), momentum, {})

    def restore(self, checkpoint: Checkpoint) -> None:
        self.network.load_state_dict(checkpoint.model)
        self.losses = checkpoint.losses
        self.optimizer.state.clear()
        for name, buffer in checkpoint.optimizer.items():
            own = torch.empty_like(self.parameters[name]).copy_(buffer)
            self.optimizer.state[self.parameters[name]]["momentum_buffer"] = own

    def way_back(self) -> Callable[[], None]:
        now = copy.deepcopy(self.checkpoint())
        return lambda: self.restore(now)
