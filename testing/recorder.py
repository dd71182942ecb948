class ReplayByCalling:
    """Stands in for CUDA graphs where there is no GPU."""

    def __init__(self):
        self.recorded = 0

    def warm_up(self, work):
        work()

    def record(self, work):
        self.recorded += 1
        return work
