"""Leaves out the work that takes most of the time of Triton's interpreter and changes no result."""

import dataclasses
import functools
import inspect
import operator
from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.language import core
from triton.runtime import interpreter

# For the dtypes that `_numpy_agrees` admits, NumPy defines these as Triton does.
OPERATORS = ("add", "sub", "mul", "and", "or", "xor", "lt", "le", "gt", "ge", "eq", "ne")


def _once_for_each(key):
    """Like functools.cache, for arguments that are unhashable or slow to hash."""

    def decorate(function):
        results = {}

        def cached(*args):
            name = key(*args)
            if name not in results:
                results[name] = function(*args)
            return results[name]

        return cached

    return decorate


def _attributes_once_for_each(cls, key):
    """Maps the arguments of the class to the attributes that its own __init__ sets."""
    initialise = cls.__init__

    @_once_for_each(key)
    def attributes(*args):
        initialise(made := object.__new__(cls), *args)
        return vars(made)

    return attributes


_block_attributes = _attributes_once_for_each(
    core.block_type, lambda element, shape: (element.name, *map(int, shape))
)
_tensor_attributes = _attributes_once_for_each(core.tensor, lambda handle, type: type.name)


def _make_block_type(self, element, shape):
    self.__dict__ = _block_attributes(element, shape)


def _make_tensor(self, handle, type):
    self.__dict__ = _tensor_attributes(None, type) | {"handle": handle}


def _numpy_agrees(name, tensor, other):
    """Whether the operands are of one kind, so that NumPy and Triton promote them alike."""
    if isinstance(other, core.tensor):
        is_alike = tensor.dtype == other.dtype or (
            tensor.dtype.is_int_signed() and other.dtype.is_int_signed()
        )
    elif type(other) is int:
        is_alike = other >= 0 or not tensor.dtype.is_int_unsigned()
    else:
        is_alike = type(other) is float and tensor.dtype.is_fp32()
    if tensor.dtype.is_bool():
        return is_alike and isinstance(other, core.tensor) and name in ("and", "or")
    return is_alike and (tensor.dtype.is_int() or (tensor.dtype.is_fp32() and name != "ne"))


def _shortcut(name, tensor, other):
    """A function from the operands' arrays to the result's, or None if Triton must compute it."""
    if _numpy_agrees(name, tensor, other):
        return getattr(operator, f"__{name}__")
    if name == "add" and tensor.dtype.is_ptr() and isinstance(other, core.tensor):
        size = max(1, tensor.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointers, offsets: pointers + size * offsets.astype(np.uint64)
    return None


def _direct(name):
    """An operator of tensors that goes straight to NumPy once it has seen the operands' types.

    The first time, Triton checks the types and computes the result. The shortcut is kept only if it
    gives the same bits.
    """
    original, known = getattr(core.tensor, f"__{name}__"), {}

    @functools.wraps(original)
    def apply(self, other, _semantic):
        value = other.value if isinstance(other, core.constexpr) else other
        if isinstance(value, core.tensor):
            key, operand = (self.type.name, value.type.name), value.handle.data
        else:
            key, operand = (self.type.name, type(value), value), value
        if found := known.get(key):
            compute, kind = found
            data = compute(self.handle.data, operand)
            return core.tensor(interpreter.TensorHandle(data, kind.scalar), kind)
        result = original(self, other, _semantic=_semantic)
        if key not in known:
            compute = _shortcut(name, self, value)
            is_same = compute and _same_bits(compute(self.handle.data, operand), result.handle.data)
            known[key] = is_same and (compute, result.type)
        return result

    return apply


def _same_bits(one, other):
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def _direct_indexing():
    """The same for x[:, None] and its like, which only change the shape."""
    original, known = core.tensor.__getitem__, {}

    @functools.wraps(original)
    def index(self, slices, _semantic):
        key = self.type.name, repr(slices)
        if key not in known:
            result = original(self, slices, _semantic=_semantic)
            known[key] = result.handle.data.shape, result.type
        shape, kind = known[key]
        handle = interpreter.TensorHandle(self.handle.data.reshape(shape), kind.scalar)
        return core.tensor(handle, kind)

    return index


_TENSOR_METHODS = {f"__{name}__": _direct(name) for name in OPERATORS} | {
    "__getitem__": _direct_indexing(),
    "__init__": _make_tensor,
}
_numpy_dtype = _once_for_each(lambda dtype: dtype.name)(interpreter._get_np_dtype)


@functools.cache
def _builtin_names(holder):
    return [name for name, member in inspect.getmembers(holder) if core.is_builtin(member)]


def _patch_builtins(holder, *rest):
    for name in _builtin_names(holder):
        if core.is_builtin(member := getattr(holder, name)):
            interpreter._patch_attr(holder, name, member, *rest)


@contextmanager
def quicker_interpreter():
    patched = set()
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once_a_launch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    # It works out every overflow check, and then ignores them outside debug mode.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(interpreter, "_patch_lang", patch_once_a_launch),
        mock.patch.object(interpreter, "_patch_builtin", _patch_builtins),
        mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        mock.patch.object(builder, "options", options),
        mock.patch.object(core.block_type, "__init__", _make_block_type),
        mock.patch.multiple(core.tensor, **_TENSOR_METHODS),
    ):
        yield
