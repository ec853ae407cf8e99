"""Triton's interpreter for the length of a `with` block, whether or not Triton was imported before.

    from tests.kernels.interpreter import interpreted

    with interpreted() as launches:
        model(batch).backward()
    assert "_norm_backward" in launches

`TRITON_INTERPRET=1` alone would have to be set before the import, and would hold for the whole process.
"""

import contextlib
import functools
import inspect
import os
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# These are defined now, so that they are compilable functions and not bound to the interpreter for good.
import parallel_kernels._triton.activations
import parallel_kernels._triton.divergence
import parallel_kernels._triton.drop
import parallel_kernels._triton.embedding
import parallel_kernels._triton.fp8
import parallel_kernels._triton.grouped
import parallel_kernels._triton.losses
import parallel_kernels._triton.norms
import parallel_kernels._triton.optimizers
import parallel_kernels._triton.permutation
import parallel_kernels._triton.probe
import parallel_kernels._triton.rotary
import parallel_kernels._triton.routing  # noqa: F401

_truncating_cast = interpreter.InterpreterBuilder.cast_impl
_narrowing_cast = interpreter.InterpreterBuilder.create_fp_to_fp
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_patch_tensor = interpreter._patch_lang_tensor
_rewritten = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())


def _rounding_cast(builder, source, dtype):
    """The interpreter truncates to bf16, where a GPU rounds."""
    if (source.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
        data = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
    elif (source.dtype.scalar, dtype.scalar) == (tl.bfloat16, tl.float32):
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    else:
        return _truncating_cast(builder, source, dtype)
    return interpreter.TensorHandle(data, dtype.scalar)


def _rounding_to_fp8(builder, source, dtype, rounding):
    """The interpreter rounds ties away from zero and drops the carry, where a GPU rounds to the nearest even."""
    if dtype.scalar.name not in _FP8:
        return _narrowing_cast(builder, source, dtype, rounding)
    data = torch.from_numpy(np.array(source.data)).to(_FP8[dtype.scalar.name]).view(torch.uint8).numpy()
    return interpreter.TensorHandle(data, dtype.scalar)


def _patch_tensor_with_index(tensor, scope):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def interpreted(on_launch=None):
    """Run CPU tensors through the Triton kernels. Yields the names of the kernels launched so far."""
    launches = []

    def run(kernel, *args, grid, warmup, **constants):
        launches.append(kernel.__name__)
        if on_launch is not None:
            on_launch(kernel, args)
        names = list(inspect.signature(kernel.fn).parameters)
        # The executor patches `tl` alone, and functions such as `tl.sum` are written against `tl.core`.
        core_patches = interpreter._patch_lang(tl.zeros.fn)
        try:
            with np.errstate(all="ignore"):
                interpreter.GridExecutor(_rewritten(kernel.fn), names, grid)(*args, **constants)
        finally:
            core_patches.restore()

    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(interpreter.InterpreterBuilder, "cast_impl", _rounding_cast),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fp_to_fp", _rounding_to_fp8),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_with_index),
    ):
        yield launches
