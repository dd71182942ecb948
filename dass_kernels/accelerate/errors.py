"""The exceptions that end a probe, and the warning of `accelerate`."""


class NeedsFrames(Exception):
    """The probe's video was too short to show what a module does. Retry with `frames`."""

    def __init__(self, frames: int) -> None:
        self.frames = frames


class AccelerateWarning(UserWarning):
    """`accelerate` fused nothing, or found a fault in the model's own code."""
