"""Finds out what the GPUs of this machine can run."""

import functools
import re

import torch

# The first generation with TF32, bfloat16 products and asynchronous copies.
AMPERE = 80


def why_torch_cannot_use(device: torch.device) -> str | None:
    """Why torch itself can run nothing on this CUDA device, or None."""
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        return f"torch {torch.__version__} finds {count} CUDA devices"
    # A device can be counted and still not start: counting works with any driver version.
    try:
        card = torch.cuda.get_device_properties(index)
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} cannot start CUDA: {' '.join(str(error).split())}"
    built = torch.cuda.get_arch_list()
    if torch.version.hip is None and not any(_runs(name, card.major, card.minor) for name in built):
        return (
            f"torch {torch.__version__} has no code for the {card.name} (compute capability "
            f"{card.major}.{card.minor}), only for {', '.join(built)}; install a build of torch "
            "that supports this card"
        )
    return None


def _runs(architecture: str, major: int, minor: int) -> bool:
    """Whether code built for `architecture` runs on a card of this compute capability.

    Machine code runs only within its generation. PTX also runs on any later card.
    """
    built = divmod(int(re.findall(r"\d+", architecture)[0]), 10)
    return built <= (major, minor) and (built[0] == major or architecture.startswith("compute"))


@functools.cache
def capability(device: torch.device) -> int:
    """The compute capability, such as 86 for 8.6. Emulated kernels on the CPU count as 9.0."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_unsuitable(device: torch.device, kernels: str, oldest: int) -> str | None:
    """Why `kernels`, which need compute capability `oldest`, cannot run on the device, or None."""
    if torch.version.hip is not None:
        return "the GPU kernels are for NVIDIA cards"
    if obstacle := why_torch_cannot_use(device):
        return obstacle
    if capability(device) < oldest:
        return (
            f"{kernels} need compute capability {oldest / 10} or later, and the "
            f"{torch.cuda.get_device_name(device)} has {capability(device) / 10}"
        )
    return None
