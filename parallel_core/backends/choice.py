"""Gives layers their back ends, and tells which they have."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from torch import nn

from parallel_core.backends.fp8 import RECIPES, Fp8
from parallel_core.backends.native import NATIVE, Backend, HasBackend
from parallel_core.backends.vendor.apex import Apex
from parallel_core.backends.vendor.transformer_engine import TransformerEngine
from parallel_core.errors import require_choice

One: TypeAlias = (
    Literal["native", "fp8", "fp8_rowwise", "fp8_blockwise", "transformer_engine", "apex"] | TransformerEngine
)
Choice: TypeAlias = One | Sequence[One]
_NAMED: dict[str, Callable[[], Backend]] = {
    "native": lambda: NATIVE,
    **{name: partial(Fp8, recipe) for name, recipe in RECIPES.items()},
    "transformer_engine": TransformerEngine,
    "apex": Apex,
}


def _resolve(choice: One) -> Backend:
    if isinstance(choice, Backend):
        return choice
    require_choice("backend", choice, tuple(_NAMED))
    return _NAMED[choice]()


def use(module: nn.Module, backend: Choice) -> None:
    """Choose who does the local arithmetic of the library's linears, experts, norms and attention in `module`.

    Parameters, their names and the collectives stay as they are. A back end takes the layers that it serves
    and leaves the others alone. Linears whose shape FP8 can't take stay in their own type, with one warning.

    Args:
        module: A layer, or anything that contains some.
        backend: `"native"`; `"fp8"`, `"fp8_rowwise"` or `"fp8_blockwise"` (linears and experts);
            `"apex"` (norms);
            `"transformer_engine"`, or a `TransformerEngine` with an FP8 recipe. Several, such as
            `("fp8", "apex")`, apply in order.

    Raises:
        ConfigError: The name is unknown, or its package is missing or too old. No layer has changed then.
    """
    choices: Sequence[Any] = backend if isinstance(backend, list | tuple) else [backend]
    for chosen in [_resolve(choice) for choice in choices]:
        unfit = []
        for layer in module.modules():
            if not isinstance(layer, HasBackend) or layer._stays_native or layer._role not in chosen.roles:
                continue
            layer._backend = chosen
            if layer._role in ("linear", "experts"):
                shape = list(
                    layer.get_parameter("weight" if layer._role == "linear" else "down_weight").shape
                )
                layer._backend, multiple = chosen.for_linear(shape)
                unfit += [(shape, multiple)] if multiple else []
        if unfit:
            warnings.warn(
                f"FP8 needs both sides of a rank's weight to be multiples of {unfit[0][1]}, so {len(unfit)} "
                f"linear(s), the first of shape {unfit[0][0]}, will not use it. backends.report() lists them.",
                stacklevel=2,
            )


def report(module: nn.Module) -> dict[str, str]:
    """The back end and kernels of this rank's linears, norms, attention and experts, by path in `module`."""
    return {
        name: layer._backend.describe(layer._role, next(module.get_submodule(name).parameters()))
        for name, layer in module.named_modules()
        if isinstance(layer, HasBackend)
    }
