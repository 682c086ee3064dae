"""Triton's interpreter builds the same few types anew at every operation, for half of its time.

Here each is built once, by Triton's own code and with its checks, and then reused. So is its
decision on how to bring two operands to one type and shape.
"""

import inspect
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
from triton.language import core
from triton.runtime import interpreter

_scalar_type = cache(interpreter._get_np_dtype)
_init_block_type, _init_tensor = core.block_type.__init__, core.tensor.__init__
_type_of_values = core._type_for_tuple_values
_block_types, _tensors = {}, {}
_SEMANTIC = interpreter.interpreter_semantic


@contextmanager
def shortcuts():
    with (
        patch.multiple(interpreter, _get_np_dtype=_numpy_type, _patch_builtin=_patch_builtins),
        patch.object(core, "_type_for_tuple_values", _tuple_type),
        patch.object(core.block_type, "__init__", _block_type),
        patch.object(core.tensor, "__init__", _tensor),
        patch.multiple(_SEMANTIC, **_MATCHERS),
    ):
        yield


def _numpy_type(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_type(dtype.scalar)


def _block_type(self, element_ty, shape):
    key = element_ty.name, type(shape), *shape
    if key not in _block_types:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = vars(self).copy()
    self.__dict__ = _block_types[key].copy()


def _tensor(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    self.__dict__ = {**_tensors[type.name], "handle": handle}


def _remembering(match):
    """`match` casts and broadcasts two operands, by their types and by the values of constants."""
    steps = {}

    def call(left, right, *flags, **options):
        key = _kind(left), _kind(right), flags, *options.items()
        if known := steps.get(key):
            return known[0](left), known[1](right)
        matched = match(left, right, *flags, **options)
        if all(found := list(map(_step, (left, right), matched))):
            steps[key] = found
        return matched

    return call


def _kind(operand):
    return operand.type.name if type(operand) is core.tensor else repr(operand)


def _step(given, matched):
    """What makes another operand like `given` into one like `matched`. None if that is a cast."""
    if matched is given:
        return lambda operand: operand
    if isinstance(given, int | float):
        return lambda _: core.tensor(matched.handle, matched.type)
    if given.dtype != matched.dtype:
        return None
    shape, dtype = matched.handle.data.shape, matched.handle.data.dtype

    def broadcast(operand):
        data = np.empty(shape, dtype)
        data[...] = operand.handle.data
        return core.tensor(interpreter.TensorHandle(data, matched.handle.dtype), matched.type)

    return broadcast


_MATCHERS = {
    name: _remembering(getattr(_SEMANTIC, name))
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value")
}


def _tuple_type(values, fields=None):
    if fields is None and set(map(type, values)) == {int}:
        return _type_of_shape(*values)
    return _type_of_values(values, fields)


@cache
def _type_of_shape(*sizes):
    return _type_of_values(sizes)


def _patch_builtins(owner, builder, scope):
    for name in _builtins(owner):
        if core.is_builtin(member := getattr(owner, name)):  # or it is patched already
            scope.set_attr(owner, name, _interpreted(member))


@cache
def _interpreted(builtin):
    def call(*arguments, _semantic=None, **keywords):
        return builtin(*arguments, _semantic=_SEMANTIC, **keywords)

    return call


@cache
def _builtins(owner):
    return [name for name, _ in inspect.getmembers(owner, core.is_builtin)]
