"""How a call reaches a Triton launcher or a twin, in eager mode and under `torch.compile`.

A kernel is three functions of one name:

- in `parallel_kernels/<family>.py`, under `@Kernel`, one that allocates the outputs and does no more;
- in `_twins/<family>.py` and `_triton/<family>.py`, one each that takes those outputs, then the same
  arguments, and fills them.

Eager calls go straight to these, since torch's dispatcher costs as much as a small kernel. Compiled
calls go through the operator `torch.ops.parallel_kernels.<name>`, which is opaque: the compiler can't
change what is saved for backward, or hold logits that were meant to be recomputed.
"""

import importlib
import typing
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import exporting, in_functional_transform, resolve
from parallel_kernels.errors import ConfigError

_LIBRARY = torch.library.Library("parallel_kernels", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
# A kernel runs no operator on the meta device. Whoever estimates its time is told its name, outputs and arguments.
meta_watcher: ContextVar[Callable[[str, tuple[Any, ...]], None] | None] = ContextVar("watcher", default=None)


def distinct(x: Tensor | None, *others: Tensor) -> Tensor | None:
    """`x`, or a view of it if it is one of `others`: `torch.compile` refuses a Function one tensor twice."""
    for other in others:
        if x is other:
            return other.view_as(other)
    return x


class _Unrecorded:
    """The `ctx` of a Function's forward when no backward will follow."""

    needs_input_grad = (False,) * 32

    def save_for_backward(self, *_: object) -> None:
        pass

    mark_non_differentiable = set_materialize_grads = save_for_backward


def apply(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, less the Python that only compilers and functional transforms need."""
    if torch.compiler.is_dynamo_compiling() or in_functional_transform():
        return function.apply(*args)
    if torch.is_grad_enabled():
        return super(torch.autograd.Function, function).apply(*args)
    return function.forward(_Unrecorded(), *args)


def _schema(allocate: Callable[..., Any]) -> str:
    hints = typing.get_type_hints(allocate)
    returned = hints.pop("return")
    outputs = ", ".join(_SCHEMA_TYPES[hint] for hint in typing.get_args(returned) or (returned,))
    inputs = ", ".join(f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in hints.items())
    return f"{allocate.__name__}(str backend, {inputs}) -> ({outputs})"


class Operator:
    """An operator without autograd, called as `operator(backend, x, ...)` inside an autograd Function.

    Args:
        allocate: Makes the contiguous outputs. Its name and annotations give the schema.
        run: Takes the back end and then `allocate`'s arguments, and returns the filled outputs.
    """

    def __init__(self, allocate: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.name = allocate.__name__
        self._run = run
        _LIBRARY.define(_schema(allocate), tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(self.name, self._run_without_autocast, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.parallel_kernels, self.name).default
        torch.library.register_fake(self.registered, lambda _, *args: allocate(*args), lib=_LIBRARY)

    def __call__(self, backend: str, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.registered(backend, *args)
        if torch.is_grad_enabled():
            raise ConfigError(
                f"{self.name} has no derivative of its own, and create_graph=True needs one. "
                "Use torch.nn.functional where you take second derivatives."
            )
        if type(args[0]) not in _PLAIN_TENSORS and not exporting():
            return self.registered(backend, *args)
        run = self._run_without_autocast if torch._C._is_any_autocast_enabled() else self._run
        return run(backend, *args)

    def _run_without_autocast(self, backend: str, *args: Any) -> Any:
        with torch._C._DisableAutocast():
            return self._run(backend, *args)


class Kernel(Operator):
    """An operator with a twin and a Triton launcher. Its first tensor decides which of them runs."""

    def __init__(self, allocate: Callable[..., Any]) -> None:
        super().__init__(allocate, self._allocate_and_fill)
        self._allocate = allocate
        self._family = allocate.__module__.rpartition(".")[2]
        self._fillers: dict[str, Callable[..., None]] = {}

    def fill(self, backend: str, outputs: tuple[Tensor | None, ...], *args: Any) -> None:
        """Write into outputs that the caller owns. For eager code, and the inside of an `Operator`."""
        if args[0].is_meta and backend in ("", "auto"):
            if watch := meta_watcher.get():
                watch(self.name, (*outputs, *args))
            return  # There are no values, and a twin's temporaries are not those of a GPU.
        name = resolve(backend, args[0])
        if name not in self._fillers:
            package = "_triton" if name == "triton" else "_twins"
            module = importlib.import_module(f"parallel_kernels.{package}.{self._family}")
            self._fillers[name] = getattr(module, self.name)
        self._fillers[name](*outputs, *args)

    def _allocate_and_fill(self, backend: str, *args: Any) -> Any:
        outputs = self._allocate(*args)
        self.fill(backend, outputs if isinstance(outputs, tuple) else (outputs,), *args)
        return outputs
