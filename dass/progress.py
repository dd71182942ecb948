"""How long work reports its progress. Subclass a monitor, and override the methods you need."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dass.data.dataset import Split


class BaseMonitor:
    def checked_file(self, done: int, total: int) -> None:
        """`done` of the data set's `total` files have been checked."""

    def noted(self, message: str) -> None:
        """Gives a line that the user should read."""


class Monitor(BaseMonitor):
    """Follows any work that goes in steps, such as an extraction or a study."""

    def started(self, task: str, total: int) -> None:
        """A part of the work, called `task`, begins. It has `total` steps."""

    def advanced(self, steps: int) -> None:
        """That many more steps are done."""

    def failed(self, message: str) -> None:
        """One item failed, such as a video or a run, and the work goes on without it."""


class TrainingMonitor(BaseMonitor):
    """Follows the training of a segmentation model."""

    def planned(self, epochs: int, chosen: Mapping[str, tuple[Any, str]]) -> None:
        """The run will have `epochs`. `chosen` has each value that suits the data, and why."""

    def started(self, videos: "Split", where: str, epochs_done: int, steps_per_epoch: int) -> None:
        """Training begins. `where` names the device, and a resumed run has `epochs_done`."""

    def finished_pretraining_epoch(self, epoch: int, epochs: int) -> None:
        """A model that is pretrained, such as BCN, has done `epoch` of `epochs`."""

    def finished_step(self) -> None:
        """The optimiser has taken a step."""

    def finished_epoch(self, epoch: int, loss: float) -> None:
        """`epoch` counts from 1, and `loss` is its mean over the training videos."""
