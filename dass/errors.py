class DassError(ValueError):
    """Something that the user can fix. The message is one line, and names the file at fault."""


class MissingExtraError(DassError, ImportError):
    """An optional part of the package is not installed."""
