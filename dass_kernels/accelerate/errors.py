class Refusal(Exception):
    """Why a module stays as it is, in words for the report."""


class NeedsFrames(Exception):
    """The probe was too short to show what a module does."""

    def __init__(self, frames: int) -> None:
        self.frames = frames


class AccelerateWarning(UserWarning):
    """Nothing was fused, or the host's own code has a fault."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")[:160]
