"""Stand-ins for CUDA graphs, where there is no GPU."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dass_kernels.torch_internals import DispatchMode, composite_of, storage_id


class ReplayByCalling:
    """Calls the work again. It is quick, but freezes nothing."""

    def __init__(self):
        self.recorded = 0

    def warm_up(self, work):
        work()

    def record(self, work):
        self.recorded += 1
        return work

    def reporting_waits(self, report):
        return contextlib.nullcontext()


class ReplayByOps(ReplayByCalling):
    """Runs the recorded ops again on the same memory, without the Python code around them.

    Like a graph, it freezes numbers and addresses, computes nothing while it records, and fails if
    the work reads a tensor's value. Like graphs in one pool, each ruins the others' memory.
    """

    def __init__(self):
        super().__init__()
        self.filled = set()

    def record(self, work):
        self.recorded += 1
        generator = torch.get_rng_state()
        try:
            with _Tape() as tape:
                result = work()
        finally:
            torch.set_rng_state(generator)
            tape.undo()

        def replay():
            # A backward graph reads what its forward graph has saved.
            for other in [t for t in self.filled if not t.made.keys() & tape.borrowed]:
                other.spoil()
                self.filled.remove(other)
            self.filled.add(tape)
            tape.play()
            return result

        return replay


class _Tape(DispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made, self.borrowed, self.originals = [], {}, set(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if composite := composite_of(op):
            with self:
                return composite(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags or op is torch.ops.aten.nonzero.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for x in _tensors((args, kwargs)):
            if storage_id(x) not in self.made and storage_id(x) not in self.borrowed:
                self.borrowed.add(storage_id(x))
                self.originals.append((x.untyped_storage(), x.untyped_storage().clone()))
        frozen = tree_map_only(torch.Tensor, _frozen, (args, kwargs))
        result = op(*args, **kwargs)
        new = {
            number: _frozen(y)
            for number, y in enumerate(_tensors(result))
            if storage_id(y) not in self.made and storage_id(y) not in self.borrowed
        }
        self.made |= {storage_id(y): y for y in new.values()}
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.steps.append((op, *frozen, new))
        return result

    def undo(self):
        while self.originals:
            storage, original = self.originals.pop()
            storage.copy_(original)
        self.spoil()

    def spoil(self):
        for y in self.made.values():
            if y.is_floating_point():
                y.untyped_storage().fill_(255)  # NaN in every floating dtype

    def play(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, new in self.steps:
                results = _tensors(op(*args, **kwargs))
                for number, y in new.items():
                    y.copy_(results[number])


def _frozen(x):
    """The same memory, whatever later becomes of the tensor and its version."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
