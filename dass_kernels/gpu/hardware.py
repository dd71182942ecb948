"""What the cards of this machine can run."""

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
    # The count comes from the driver's management library, which works with any driver.
    try:
        card = torch.cuda.get_device_properties(index)
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} cannot start CUDA: {' '.join(str(error).split())}"
    built = torch.cuda.get_arch_list()
    if torch.version.hip is None and not any(_runs(name, card.major, card.minor) for name in built):
        return (
            f"torch {torch.__version__} has no code for the {card.name} (compute capability "
            f"{card.major}.{card.minor}), only for {', '.join(built)}; install a build that has"
        )
    return None


def _runs(architecture: str, major: int, minor: int) -> bool:
    """Machine code runs within its generation, and PTX on any later card too."""
    built = divmod(int(re.findall(r"\d+", architecture)[0]), 10)
    return built <= (major, minor) and (built[0] == major or architecture.startswith("compute"))


@functools.cache
def capability(device: torch.device) -> int:
    """As in 86 for 8.6. Emulated kernels take CPU tensors, and stand for a recent card."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_unsuitable(device: torch.device, kernels: str, oldest: int) -> str | None:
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
