"""Launches one kernel for layer after layer, and has Triton examine its arguments only once.

At each ordinary launch, Triton derives a cache key from every argument, compares the kernel's
globals, and asks the driver about every pointer. That is most of a launch's time on the host.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from triton.runtime import driver


class Repeated:
    """A kernel with its grid and all its arguments but the first few, for use within one pass.

    The first few must be integers in `do_not_specialize`, so that one compiled kernel suits all
    their values. `shared` has all the others in order, the constants included.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, int, int], *shared: Any, **options: Any
    ) -> None:
        self.kernel, self.grid, self.shared, self.options = kernel, grid, shared, options
        self._compiled: Any = None
        self._direct: Callable[..., None] | None = None
        self._values: list[Any] = []
        self._stream = 0

    def __call__(self, *numbers: int) -> None:
        if self._compiled is None:
            # The interpreter returns None, so it takes this branch every time.
            self._compiled = self.kernel[self.grid](*numbers, *self.shared, **self.options)
            return
        if self._direct is None:
            self._direct = self._compiled[self.grid]
            self._values = [u.data_ptr() if isinstance(u, Tensor) else u for u in self.shared]
            self._stream = driver.active.get_current_stream(driver.active.get_current_device())
        self._direct(*numbers, *self._values, stream=self._stream)
