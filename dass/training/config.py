import math
from dataclasses import dataclass, field
from typing import Any

from dass.errors import DassError
from dass.metrics.scores import check_protocol


@dataclass(frozen=True)
class TrainConfig:
    """Everything that decides a run's weights and scores. None stands for the model's recipe."""

    data: str
    split: int = 1
    model: str = "dass"
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    seed: int = 0
    learning_rate: float | None = None
    batch_size: int = 1
    precision: str = "float32"
    standardize: bool = False
    layout: str | None = None
    fps: float | None = None
    background: list[str] | None = None
    protocol: str = "mstcn"
    weight_decay: float | None = None
    pretrain_epochs: int | None = None

    def __post_init__(self) -> None:
        check_protocol(self.protocol)
        for name in ("epochs", "batch_size", "learning_rate", "fps"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise DassError(f"{name} must be positive, not {value}")
        if self.precision not in ("float32", "bfloat16"):
            raise DassError(f"precision must be float32 or bfloat16, not {self.precision!r}")
        for name in ("seed", "weight_decay", "pretrain_epochs"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise DassError(f"{name} must be zero or more, not {value}")
        if self.pretrain_epochs and self.model != "bcn":
            raise DassError(f"only bcn is pretrained, not {self.model}")
