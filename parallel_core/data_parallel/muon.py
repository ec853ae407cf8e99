"""Muon (Jordan et al. 2024): momentum, with each matrix's update orthogonalised by a Newton-Schulz iteration."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.backends.matmul import no_autocast
from parallel_core.errors import ConfigError, require_choice, require_positive

RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
# The clip watches the log-sum-exp, which is ln(keys) even where all logits are 0. No shrinking gets below that.
_LOWEST_QK_CLIP = 20
_USE = "Pass the class itself: DistributedOptimizer(model, data_parallel.Muon, mesh=mesh, lr=...)."


class Muon(torch.optim.Optimizer):
    """The `optimizer_class` that makes `DistributedOptimizer` take Muon's steps, at any layout.

    Each logical matrix whose role is `"weight"` gets the step of `torch.optim.Muon`. All other parameters get
    AdamW, with the same `lr` and `weight_decay`. Parameter groups may differ in all options but `ns_coefficients`,
    `eps`, `ns_steps` and `qk_clip`.

    Args:
        params: `DistributedOptimizer` passes these.
        lr: The learning rate.
        weight_decay: Decoupled, as AdamW's.
        momentum: That of the matrices.
        nesterov: Whether it is Nesterov's.
        ns_coefficients: Those of the iteration's polynomial.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: The number of iterations.
        adjust_lr_fn: What a matrix's shape multiplies `lr` by. `None` or `"original"`: `√max(1, rows / columns)`.
            `"match_rms_adamw"`: `0.2 √max(rows, columns)`, with which a rate that suits AdamW suits the matrices
            too. `"spectral_unclamped"`: `√(rows / columns)`.
        adamw_betas: The `betas` of the other parameters.
        adamw_eps: Their `eps`.
        qk_clip: After each step, shrink the query and key weights of each attention head whose logits have passed
            this, such as 100 (Kimi K2, 2025). At least 20.
    """

    def __init__(
        self,
        params: Iterable[Any],
        *,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        qk_clip: float | None = None,
    ) -> None:
        require_positive(ns_steps=ns_steps)
        _require_numbers("ns_coefficients", ns_coefficients, 3, "three finite numbers", math.isfinite)
        _require_numbers("eps", eps, 0, "a positive number", lambda x: x > 0)
        if qk_clip is not None:
            needed = f"at least {_LOWEST_QK_CLIP}, since it bounds a softmax's log-sum-exp"
            _require_numbers("qk_clip", qk_clip, 0, needed, lambda x: x >= _LOWEST_QK_CLIP)
        # These are no group's, since a rank also orthogonalises matrices that it has no part of.
        self._shared: dict[str, Any] = {"ns_coefficients": tuple(ns_coefficients), "eps": eps}
        self._shared |= {"ns_steps": ns_steps, "qk_clip": qk_clip}
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        adamw = {"adamw_betas": adamw_betas, "adamw_eps": adamw_eps}
        super().__init__(params, {**defaults, "adjust_lr_fn": adjust_lr_fn, **adamw})
        for group in self.param_groups:
            _check_numbers(group)
            if any(map(is_dtensor, group["params"])):
                raise ConfigError(
                    "Muon can't step weights that FSDP2 has sharded. Leave fully_shard out, or use AdamW."
                )
        self._check_groups()

    def step(self, closure: Any = None) -> Any:
        """Raises: only `DistributedOptimizer` knows the logical matrices, and which ranks hold them."""
        raise ConfigError(f"Muon takes no step by itself, nor through a subclass or a function. {_USE}")

    def _check_groups(self) -> None:
        for group in self.param_groups:
            require_choice("adjust_lr_fn", group["adjust_lr_fn"], tuple(RATE_FACTORS))
            for name in {"use_muon", "algorithm"} & group.keys():
                raise ConfigError(
                    f"A group of Muon's has {name}={group[name]!r}, but a tensor's role decides whether it gets Muon "
                    "or AdamW. Leave that key out, and name a head or a router of yours in weight_roles()."
                )
            if "betas" in group:
                raise ConfigError(
                    "A group of Muon's has betas. Give AdamW's options as adamw_betas and adamw_eps."
                )
            for name, value in self._shared.items():
                if group.get(name, value) != value:
                    raise ConfigError(
                        f"A parameter group has {name}={group[name]!r}, but all of Muon's share {value!r}. Pass "
                        f"{name}= to DistributedOptimizer, or for AdamW's epsilon adamw_eps=."
                    )


def _require_numbers(name: str, value: Any, count: int, needed: str, fits: Callable[[float], bool]) -> None:
    """A `count` of 0 stands for a single number. Tensors on a device are not read."""
    values = value if count else [value]
    if (
        not isinstance(values, tuple | list)
        or len(values) != max(count, 1)
        or not all(
            x.numel() == 1 if isinstance(x, Tensor) else isinstance(x, int | float) and fits(x)
            for x in values
        )
    ):
        raise ConfigError(f"{name} must be {needed}, but is {value!r}.")


def _check_numbers(group: Mapping[str, Any]) -> None:
    for name in ("lr", "weight_decay", "adamw_eps"):
        _require_numbers(name, group[name], 0, "a finite number from 0 up", lambda x: 0 <= x < math.inf)
    _require_numbers("momentum", group["momentum"], 0, "from 0 to below 1", lambda x: 0 <= x < 1)
    _require_numbers(
        "adamw_betas", group["adamw_betas"], 2, "two numbers from 0 to below 1", lambda x: 0 <= x < 1
    )
    require_choice("nesterov", group["nesterov"], (False, True))


def is_muon(optimizer_class: object) -> bool:
    """Whether it is `Muon`, or a `partial` of it."""
    return getattr(optimizer_class, "func", optimizer_class) is Muon


def takes_muon(held: ShardedTensorInfo) -> bool:
    """Whether the parameter consists of matrices that Muon suits. The others get AdamW."""
    boxes = held.sharding.boxes
    return held.sharding.role == "weight" and bool(boxes) and all(len(box.shape) == 2 for box in boxes)


def orthogonalize(x: Tensor, *, coefficients: tuple[float, ...], steps: int, eps: float) -> Tensor:
    """Bring the singular values of each of `[matrices, rows, columns]` near 1. `x` is given up."""
    (a, b, c), tall = coefficients, x.shape[1] > x.shape[2]
    with no_autocast(x.device):
        x = x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps))
        for _ in range(steps):
            gram = x.mT @ x if tall else x @ x.mT
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x
