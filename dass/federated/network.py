"""The model that the sites train together, with the embedding head that the contrast needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.devices import exclusive_generators
from dass.errors import DassError
from dass.federated.config import FEDSEG, Config, Plan
from dass.federated.images.network import UNet
from dass.models import Segmenter
from dass.models.partial_loss import check_takes_partial_labels
from dass.models.segmenter import Output
from dass.runs.record import RunRecord
from dass.training.planning import tried_model

_EMBEDDING_WIDTH = 64


class Network(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.model = (
            UNet(plan.channels, len(plan.classes))
            if plan.config.takes_images
            else build_segmenter(plan)
        )
        self.embedder = None
        self._hidden: list[Tensor] = []
        if plan.config.method == FEDSEG:
            heads: list[Any] = [m for n, m in self.model.named_modules() if n.endswith("conv_out")]
            if not heads:
                raise DassError("the contrast needs a stage that is not ed; use --method backce")
            width = heads[-1].weight.shape[1]
            heads[-1].register_forward_pre_hook(lambda _, inputs: self._hidden.append(inputs[0]))
            self.embedder = nn.Sequential(
                nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _EMBEDDING_WIDTH)
            )

    def forward(self, x: Tensor, lengths: Tensor | None) -> tuple[Output, Tensor | None]:
        """Also the last hidden layer as (batch, ..., width), if there is an embedding head."""
        output = self.model(x, lengths)
        if not self._hidden:
            return output, None
        hidden = self._hidden.pop()
        # Neighbouring pixels add little to the contrast but time.
        pooled = F.avg_pool2d(hidden, 2, ceil_mode=True) if hidden.dim() == 4 else hidden
        return output, pooled.movedim(1, -1)

    def embed(self, hidden: Tensor) -> Tensor:
        assert self.embedder is not None
        return F.normalize(self.embedder(hidden), dim=-1)


def check_buildable(config: Config, classes: list[str]) -> None:
    """So that a bad option does not wait for the sites."""
    with exclusive_generators():
        Network(Plan(config, classes, channels=1))


def build_segmenter(plan: Plan) -> Segmenter:
    record = RunRecord(plan.config.as_training(), plan.classes, plan.channels, {})
    model = tried_model(record, torch.device("cpu"))
    check_takes_partial_labels(record.config.model)
    return model
