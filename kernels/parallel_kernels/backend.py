"""The choice between Triton and the torch twins."""

import contextlib
import functools
import importlib.util
import os
import shutil
import warnings
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from parallel_kernels.errors import ConfigError, require_choice
from parallel_kernels.hardware import capabilities

_VARIABLE = "PARALLEL_KERNELS_BACKEND"
_NAMES = ("auto", "torch", "triton")
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)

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
    require_choice("backend", name, _NAMES)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_for(x: Tensor) -> Literal["torch", "triton"]:
    """The back end that a kernel called on `x` would use now.

    Triton serves GPU tensors, and CPU tensors under `TRITON_INTERPRET=1`. The twins serve the rest,
    and always serve float64, empty tensors, and `torch.export` and ONNX export. Where Triton can't build
    its kernels, as on a machine with no C compiler, the twins serve the GPU too, after one warning.
    """
    return resolve(_forced, x)


def forced_backend() -> str:
    """What `use_backend` has set, or "". It reads nothing else, so `torch.compile` can guard on it."""
    return _forced


def resolve(forced: str, x: Tensor) -> Literal["torch", "triton"]:
    """The back end for `x`, given an earlier answer of `forced_backend`."""
    name = forced or os.environ.get(_VARIABLE) or "auto"
    if name not in _NAMES:
        require_choice(_VARIABLE, name, _NAMES)
    if name == "torch" or x.dtype not in _TRITON_DTYPES or exporting() or x.numel() == 0:
        return "torch"
    if x.is_cpu and _interpreting() and _has_triton():
        return "triton"
    on_gpu = capabilities(x.device).gpu and not x.is_meta
    if name == "auto":
        return "triton" if on_gpu and _works(x.device) else "torch"
    if not _has_triton():
        raise ConfigError('The "triton" back end is forced, but Triton is missing. Run `pip install triton`.')
    if on_gpu and (failure := triton_failure(x.device)):
        raise ConfigError(f'The "triton" back end is forced, but {failure}')
    if not on_gpu and not x.is_meta:
        raise ConfigError(
            f'The "triton" back end is forced, but the tensor is on {x.device}. '
            'Move it to a GPU, start Python with TRITON_INTERPRET=1, or choose "auto".'
        )
    return "triton"


@functools.cache
def triton_failure(device: torch.device) -> str:
    """Why Triton can't run on a GPU, or "". It builds C code on first use, so that it imports proves nothing."""
    advice = "Triton needs a C compiler, such as gcc, and Python's headers."
    # A kernel cache from another machine may let one launch succeed, so look for the compiler too.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return f"no C compiler was found. {advice}"
    try:
        importlib.import_module("parallel_kernels._triton.probe").try_launch(device)
    except Exception as error:  # Triton's compiler, its driver and the C compiler each raise their own kinds.
        return f"its first launch failed with {type(error).__name__}: {error}. {advice}"
    return ""


@functools.cache
def _works(device: torch.device) -> bool:
    if not _has_triton():
        return False
    if failure := triton_failure(device):
        warnings.warn(
            f"The slower torch kernels will run on {device} in place of Triton's, because {failure} "
            f"Set {_VARIABLE}=torch to choose them with no warning.",
            stacklevel=2,
        )
    return not failure


def exporting() -> bool:
    """Whether an exporter is tracing, which needs standard operators and no loop over a size."""
    # In torch 2.11, `is_exporting()` is also true under `torch.compile`.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def in_functional_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which our autograd Functions do not serve."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
