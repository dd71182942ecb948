import torch


def why_unsuitable(device: torch.device) -> str | None:
    """Both backends are written for the tensor cores of Ampere and later."""
    if torch.version.hip is not None:
        return "the GPU kernels are for NVIDIA cards"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        return (
            f"the GPU kernels need compute capability 8.0 or later, and the {card.name} has "
            f"{card.major}.{card.minor}"
        )
    return None
