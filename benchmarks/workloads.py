"""Gives contenders the same weights and inputs, and checks that they compute the same thing."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Contender, UnavailableError

_SAMPLES = 509  # A prime, so that the samples don't line up with the columns.
Answers = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Workload:
    """A contender, a call that runs it once and returns samples of its results, and one that finds its memory."""

    contender: Contender
    answers: Callable[[], Answers]
    peak_bytes: Callable[[], int] | None = None

    def checked(self, expected: Answers, tolerance: float) -> Contender:
        """The contender, if its answers are the expected ones."""
        require_same(self.answers(), expected, tolerance)
        return self.contender


def forward_backward(step: Callable[[], Mapping[str, Tensor]], leaves: Iterable[Tensor]) -> Workload:
    """`step` runs forward and backward, and returns what to compare. `leaves` start with no gradient."""
    leaves = list(leaves)

    def clear() -> None:
        for leaf in leaves:
            leaf.grad = None

    def answers() -> Answers:
        clear()
        return {name: samples(result) for name, result in step().items()}

    return Workload(Contender(step, clear), answers)


def samples(x: Tensor) -> list[float]:
    """Some elements from all over a tensor."""
    count = min(_SAMPLES, x.numel())
    places = torch.arange(count, device=x.device) * x.numel() // count
    return x.detach().flatten()[places].tolist()


def require_same(actual: Answers, expected: Answers, tolerance: float) -> None:
    """Raise unless each answer is within `tolerance` of the expected one, relative to its norm."""
    for name, values in expected.items():
        theirs, wanted = (torch.tensor(some, dtype=torch.float64) for some in (actual[name], values))
        error, norm = (theirs - wanted).norm(), wanted.norm()
        if not error <= tolerance * norm:
            raise UnavailableError(
                f"computes something else: {name} is off by {error / norm:.1e} of its norm"
            )


def seeded(name: str, *shape: int, std: float = 1.0) -> Tensor:
    """Normal values that follow from the name, so that any process can draw them."""
    return std * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def weight(name: str, *shape: int) -> Tensor:
    """The whole parameter with this logical name."""
    return seeded(name, *shape, std=0.02) + name.endswith("norm.weight")


def token_ids(batch: int, length: int, vocab: int) -> tuple[Tensor, Tensor]:
    """Inputs, and the token that follows each."""
    ids = torch.randint(vocab, (batch, length + 1), generator=torch.Generator().manual_seed(0))
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def compiled(function: Any, *, quick: bool) -> Any:
    """`torch.compile` for fixed shapes. A smoke test traces it but generates no code, which takes long."""
    return torch.compile(function, dynamic=False, backend="aot_eager" if quick else "inductor")


def training_dtype(device: torch.device) -> torch.dtype:
    """bf16, but fp32 on a CPU whose bf16 matmuls are up to 50 times slower, and would take hours."""
    slow = device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.float32 if slow else torch.bfloat16


def require_liger(device: torch.device) -> None:
    """Raise unless Liger's kernels can run. Triton's interpreter will do, to check the calls."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UnavailableError("needs a GPU")
