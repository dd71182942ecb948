class Monitor:
    """Hears how a long task goes. Override what you need."""

    def started(self, task: str, total: int) -> None:
        pass

    def advanced(self, steps: int) -> None:
        pass

    def noted(self, message: str) -> None:
        pass

    def failed(self, message: str) -> None:
        pass
