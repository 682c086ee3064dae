"""Triton's interpreter builds the same few types anew at every operation, for half of its time.

Here each is built once, by Triton's own code and with its checks, and then reused.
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


@contextmanager
def shortcuts():
    with (
        patch.multiple(interpreter, _get_np_dtype=_numpy_type, _patch_builtin=_patch_builtins),
        patch.object(core, "_type_for_tuple_values", _tuple_type),
        patch.object(core.block_type, "__init__", _block_type),
        patch.object(core.tensor, "__init__", _tensor),
    ):
        yield


def _numpy_type(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_type(dtype.scalar)


def _block_type(self, element_ty, shape):
    key = element_ty.name, type(shape), *shape
    if key not in _block_types:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = vars(self).copy()
    vars(self).update(_block_types[key])


def _tensor(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    vars(self).update(_tensors[type.name], handle=handle)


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
            interpreter._patch_attr(owner, name, member, builder, scope)


@cache
def _builtins(owner):
    return [name for name, _ in inspect.getmembers(owner, core.is_builtin)]
