"""The choice between Triton and the torch twins."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from parallel_kernels.checks import check_choice
from parallel_kernels.errors import ConfigError

_VARIABLE = "PARALLEL_KERNELS_BACKEND"
_NAMES = ("auto", "torch", "triton")
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# One value for the process, since autograd recomputes checkpointed layers on threads of its own.
_forced = ""


@contextlib.contextmanager
def use_backend(name: Literal["auto", "torch", "triton"]) -> Iterator[None]:
    """Force a back end in the whole process, for the length of a `with` block.

    It overrides the environment variable `PARALLEL_KERNELS_BACKEND`, which takes the same names.
    A backward pass uses the choice of its forward pass, wherever it is called.

    Args:
        name: `"torch"` for the twins, `"triton"` to raise where Triton can't run, or `"auto"`.
    """
    global _forced
    check_choice(name, _NAMES, what="The back end")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_for(x: Tensor) -> Literal["torch", "triton"]:
    """The back end that a kernel called on `x` would use now.

    Triton serves GPU tensors, and CPU tensors under `TRITON_INTERPRET=1`. The twins serve the rest,
    and always serve float64, empty tensors, and `torch.export` and ONNX export.
    """
    return resolve(_forced, x)


def forced_backend() -> str:
    """What `use_backend` has set, or "". It reads nothing else, so `torch.compile` can guard on it."""
    return _forced


def resolve(forced: str, x: Tensor) -> Literal["torch", "triton"]:
    """The back end for `x`, given an earlier answer of `forced_backend`."""
    name = forced or os.environ.get(_VARIABLE) or "auto"
    if name not in _NAMES:
        check_choice(name, _NAMES, what=_VARIABLE)
    if name == "torch" or x.dtype not in _TRITON_DTYPES or exporting() or x.numel() == 0:
        return "torch"
    reachable = x.is_cuda or (x.is_cpu and _interpreting())
    if name == "auto":
        return "triton" if reachable and _has_triton() else "torch"
    if not _has_triton():
        raise ConfigError('The "triton" back end is forced, but Triton is missing. Run `pip install triton`.')
    if not reachable and not x.is_meta:
        raise ConfigError(
            f'The "triton" back end is forced, but the tensor is on {x.device}. '
            'Move it to a GPU, start Python with TRITON_INTERPRET=1, or choose "auto".'
        )
    return "triton"


def exporting() -> bool:
    """Whether an exporter is tracing, which needs standard operators and no loop over a size."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
