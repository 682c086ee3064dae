"""A device that runs the kernels in Triton's interpreter, and is stricter than a GPU.

New memory and the masked lanes of a load hold NaN, an access outside a kernel's arguments fails,
and a graph replays exactly the launches that it captured. TRITON_INTERPRET is not used: Triton
reads it once, at import, and the same process also compiles.
"""

import warnings
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from ml_dtypes import float8_e4m3fn
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_core.backends.cuda.device import as_array
from engine_core.backends.interface import DTYPES
from tests.backends.cuda.shortcuts import shortcuts

BUILDER = interpreter.interpreter_builder


class Interpreter:
    name = "interpreter"
    capability = 90
    processors = 4
    shared_memory = 2**20

    def __init__(self, memory=2**26):
        self.memory = memory
        self.replays = 0
        self._allocations = weakref.WeakValueDictionary()
        self._captured = None

    def free_memory(self):
        return max(self.memory - sum(each.nbytes for each in self._allocations.values()), 0)

    def allocate(self, shape, dtype):
        rubbish = torch.nan if dtype.is_floating_point else -(2**30) if dtype.itemsize > 2 else 127
        tensor = torch.full(shape, rubbish, dtype=dtype)
        self._allocations[tensor.data_ptr()] = tensor
        return tensor

    def upload(self, values, out):
        assert self._captured is None, "a graph would repeat this copy from stale staging"
        with np.errstate(over="ignore"):
            as_array(out)[...] = values

    def stage(self, values):
        return torch.from_numpy(values.copy()).clone

    def download(self, tensor):
        assert self._captured is None, "a capture cannot wait"
        return as_array(tensor.clone()).copy

    def launch(self, kernel, grid, *arguments, **constants):
        self._queue(partial(self._interpret, kernel, grid, arguments, constants))

    def compile(self, launches):
        for launch in launches:
            launch()

    def matmul(self, x, weights, out):
        self._queue(lambda: out.copy_(x.float() @ weights.float().T))

    def capture(self, work):
        launches = self._captured = []
        work()
        self._captured = None

        def replay():
            self.replays += 1
            for launch in launches:
                launch()

        return replay

    def _queue(self, launch):
        if self._captured is None:
            launch()
        else:
            self._captured.append(launch)

    def _interpret(self, kernel, grid, arguments, constants):
        if 0 in grid:
            return
        tensors = [each.base if isinstance(each, TensorDescriptor) else each for each in arguments]
        tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
        directories = [tensor for tensor in tensors if tensor.dtype == torch.int64]
        for address in (each for table in directories for each in table.flatten().tolist()):
            tensors += [self._allocations[address]] if address in self._allocations else []
        with _interpreting([_extent(tensor) for tensor in tensors]):
            _interpreted(kernel.fn)[grid](*arguments, **constants)


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize


@contextmanager
def _interpreting(extents):
    def checked(access, mask_at):
        def check(*arguments, **options):
            reached = arguments[0].data[np.asarray(arguments[mask_at].data, bool)]
            if reached.size:
                low, high = int(reached.min()), int(reached.max())
                assert any(a <= low and high <= b for a, b in extents), "out of bounds"
            return access(*arguments, **options)

        return check

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        stack.enter_context(shortcuts())
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(
            patch.multiple(
                BUILDER,
                options=replace(BUILDER.options, sanitize_overflow=False),
                create_masked_load=checked(partial(_load, BUILDER.create_masked_load), 1),
                create_masked_store=checked(BUILDER.create_masked_store, 2),
                # A GPU's drop a NaN, which Triton's would keep.
                create_maxnumf=partial(BUILDER.binary_op, op=np.fmax),
                create_minnumf=partial(BUILDER.binary_op, op=np.fmin),
                create_dot=_dot,
                create_fma=_fma,
                create_fp_to_fp=_from_e4m3,
                create_inline_asm=_assembly,
                cast_impl=partial(_cast, BUILDER.cast_impl),
            )
        )
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # for Triton's own functions
        yield


def _load(original, places, mask, other, *arguments, **options):
    """Triton's gives zeros where nothing is loaded. A GPU leaves what the registers held.

    A load of one value keeps its zero, since the interpreter passes a lone `other` of 0 as None.
    """
    if other is None and places.data.size > 1:
        dtype = np.dtype(interpreter._get_np_dtype(element := places.get_element_ty()))
        bits = np.full(places.data.shape, 256**dtype.itemsize // 2 - 1, f"i{dtype.itemsize}")
        other = interpreter.TensorHandle(bits.view(dtype), element)
    return original(places, mask, other, *arguments, **options)


def _numbers(handle):
    """The interpreter holds bfloat16 as integers, and would multiply those."""
    return handle.data.view(DTYPES["bfloat16"]) if handle.dtype == tl.bfloat16 else handle.data


def _dot(a, b, sums, *_):
    """Rounds after every 16 products, as a tensor core does. numpy's order would show the tile."""
    left, right, total = _numbers(a).astype(np.float64), _numbers(b).astype(np.float64), sums.data
    for first in range(0, len(right), 16):
        total = (total + left[:, first : first + 16] @ right[first : first + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def _fma(x, y, z):
    """Triton's rounds the product."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _from_e4m3(source, to, _):
    assert source.dtype == tl.float8e4nv and to.scalar == tl.float16
    return interpreter.TensorHandle(source.data.view(float8_e4m3fn).astype(np.float16), tl.float16)


def _assembly(text, _, operands, *__):
    """The PTX instructions that the kernels name, as NVIDIA's manual defines them."""
    name, *arguments = text.rstrip(";").replace(",", "").split()
    a, b, c = (operands[int(each[1:]) - 1].data for each in arguments[1:4])
    result = np.zeros_like(a)
    if name in ("fma.rn.f16x2", "fma.rn.bf16x2"):
        half = DTYPES["bfloat16" if "bf" in name else "float16"]
        x, y, z = (np.ascontiguousarray(each).view(half).astype(np.float64) for each in (a, b, c))
        result = (x * y + z).astype(half).view(np.int32)
    elif name == "lop3.b32":
        for row in (row for row in range(8) if int(arguments[4], 16) >> row & 1):
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    else:
        assert name == "prmt.b32" and not (c & 0x8888).any()  # which would spread a sign
        for place in range(4):
            choice = c >> 4 * place & 7
            result |= (np.where(choice < 4, a, b) >> 8 * (choice % 4) & 255) << 8 * place
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, tl.int32))


def _cast(original, source, to):
    if to.scalar == tl.bfloat16:
        rounded = source.data.astype(DTYPES["bfloat16"])
        return interpreter.TensorHandle(rounded.view(np.uint16), tl.bfloat16)
    if source.dtype == tl.bfloat16:
        return interpreter.TensorHandle(_numbers(source).astype(np.float32), tl.float32)
    return original(source, to)
