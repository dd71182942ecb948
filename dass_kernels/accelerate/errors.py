"""The exceptions that end a probe, and the warning of `accelerate`."""


class Refusal(Exception):
    """A module cannot be fused. The message is the reason that the report shows."""


class NeedsFrames(Exception):
    """The probe's video was too short to show what a module does. Retry with `frames`."""

    def __init__(self, frames: int) -> None:
        self.frames = frames


class AccelerateWarning(UserWarning):
    """`accelerate` fused nothing, or found a fault in the model's own code."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")[:160]
