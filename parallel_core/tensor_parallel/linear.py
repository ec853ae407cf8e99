"""Column and row parallel linears, after Shoeybi et al. 2019 and Korthikanti et al. 2022."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.adapters import Adaptable
from parallel_core._autograd.linear import WHOLE, Overlap, Settings
from parallel_core._autograd.splits import expects_split_tokens, note_origin
from parallel_core._geometry.partition import check_ranges, split_ranges
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.backends.choice import Choice, use
from parallel_core.backends.native import HasBackend
from parallel_core.comm.differentiable import gather_tokens
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, LayoutError, require_bool, require_positive

T = TypeVar("T")


def _per_part(option: str, value: T | Mapping[str, T], parts: Mapping[str, int]) -> Mapping[str, T]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(parts, value)
    if not value.keys() <= parts.keys():
        raise ConfigError(f"{option} names {list(value)}, but the outputs are {list(parts)}.")
    return value


def gather_features(x: Tensor, ranges: Sequence[Sequence[range]], group: Group) -> Tensor:
    """Join the last dimension over the group. `ranges` has every rank's share of each fused part."""
    if group.size == 1:
        return x
    sizes = [[len(part[rank]) for part in ranges] for rank in range(group.size)]
    widest = max(sum(row) for row in sizes)
    padded = x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1]))
    everyone = gather_tokens(padded[None], group).unbind()
    pieces = [
        theirs.split([*row, widest - sum(row)], -1) for theirs, row in zip(everyone, sizes, strict=True)
    ]
    return torch.cat([theirs[part] for part in range(len(ranges)) for theirs in pieces], -1)


class _Linear(DeclaredModule, HasBackend, Adaptable):
    _role = "linear"
    _overlap = WHOLE
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    group: Group
    sequence_parallel: bool

    def _settings(self) -> Settings:
        return Settings(self.group, self.sequence_parallel, self._overlap, self._backend)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, "
            f"group={self.group}, sequence_parallel={self.sequence_parallel}"
        )


def set_overlap(module: torch.nn.Module, *, gather: bool = True, scatter: bool = True) -> None:
    """Set `overlap_gather` and `overlap_scatter` of every parallel linear in `module`. All ranks must agree."""
    linears = [layer for layer in module.modules() if isinstance(layer, _Linear)]
    if (gather or scatter) and any(each.group.size > 1 and not each.sequence_parallel for each in linears):
        raise ConfigError(
            "Overlap cuts up the all-gather and the reduce-scatter of sequence parallelism, but a linear has "
            "sequence_parallel=False. Turn that on, or the overlap off."
        )
    for layer in linears:
        layer._overlap = Overlap(bool(gather), bool(scatter))


class ColumnParallelLinear(_Linear):
    """A linear layer whose output features are split across a group.

    |          | plain          | sequence parallel                  |
    |----------|----------------|------------------------------------|
    | input    | `[T, in]`      | `[T / n, in]`                      |
    | output   | `[T, out / n]` | `[T, out / n]`                     |
    | forward  | nothing sent   | one all-gather                     |
    | backward | one all-reduce | one all-gather, one reduce-scatter |

    Backward's collectives overlap its matmuls. Only the local input is saved, and none if the weight is frozen.

    Args:
        in_features: The input's width.
        out_features: The whole output's width. A mapping such as `{"gate": 1024, "up": 1024}` fuses several
            linears into one matmul: each is split on its own, the local output has this rank's shares side
            by side, and the logical tensors are `gate.weight`, `up.weight` and so on.
        bias: Whether to add a bias.
        group: The ranks that share the layer.
        sequence_parallel: The input's dimension 0 is split over the group.
        gather_output: Return the whole output, `[T, out]`, for one more all-gather.
        unit: How many features stay together on one rank, such as a head's; one number, or one for each part.
        ranges: Every rank's features, in place of an even split; for a fused layer, by part. Neighbours with
            the same range hold copies, and each must send back only its own share of the output's gradient.
        overlap_gather: Under sequence parallelism, run an all-gather and its matmul as a ring of n chunks, each
            of which travels while another is multiplied.
        overlap_scatter: The same for a matmul and its reduce-scatter.
        backend: Who does the local matmuls, as for `backends.use`.
        init: The weight's distribution. By default, that of `nn.Linear`.
        bias_init: The bias's distribution. By default, that of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.

    Attributes:
        in_features: As given.
        out_features: As given.
        sequence_parallel: As given.
        group: The `Group`.
        ranges: Every rank's features, in the form that the argument takes.
        local_ranges: This rank's features of each part. The one part of a plain layer is called `""`.
        local_sizes: Their lengths, for `split`.
    """

    _source_checked = False

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        bias: bool = True,
        *,
        group: GroupLike,
        sequence_parallel: bool = False,
        gather_output: bool = False,
        unit: int | Mapping[str, int] = 1,
        ranges: Sequence[range] | Mapping[str, Sequence[range]] | None = None,
        overlap_gather: bool = False,
        overlap_scatter: bool = False,
        backend: Choice = "native",
        init: Init | None = None,
        bias_init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        group = Group.of(group)
        require_bool(bias=bias, sequence_parallel=sequence_parallel, gather_output=gather_output)
        require_bool(overlap_gather=overlap_gather, overlap_scatter=overlap_scatter)
        parts = dict(out_features) if isinstance(out_features, Mapping) else {"": out_features}
        if isinstance(out_features, Mapping) and not (parts and all(isinstance(n, str) and n for n in parts)):
            raise ConfigError(f"A fused linear needs a name for each output, but out_features is {parts}.")
        require_positive(in_features=in_features, **{name or "out_features": n for name, n in parts.items()})
        units = _per_part("unit", unit, parts)
        given = {} if ranges is None else _per_part("ranges", ranges, parts)
        shares = {
            name: tuple(given[name])
            if name in given
            else split_ranges(n, group.size, unit=units.get(name, 1))
            for name, n in parts.items()
        }
        copied = [name for name, n in parts.items() if check_ranges(shares[name], n, group.size)]
        if copied and gather_output:
            raise LayoutError("gather_output=True can't join ranges that are copies. Split without copies.")

        def record(parameter: str, trailing: tuple[int, ...], chosen: Init | None) -> Sharding:
            boxes, offset = [], 0
            for name, total in parts.items():
                boxes.append(
                    box_along(
                        (total, *trailing),
                        0,
                        shares[name][group.rank],
                        name=f"{name}.{parameter}" if name else "",
                        local_start=(offset, *[0] * len(trailing)),
                        partial_over=group if name in copied else None,
                    )
                )
                offset += boxes[-1].size[0]
            return Sharding(tuple(boxes), split_over=(group,), init=chosen or Uniform(in_features**-0.5))

        records = {
            "weight": record("weight", (in_features,), init),
            "bias": record("bias", (), bias_init) if bias else None,
        }
        super().__init__(records, copies=group if copied else None, device=device, dtype=dtype)
        self.in_features, self.out_features = in_features, parts.get("", parts)
        self.group, self.sequence_parallel, self.gather_output = group, sequence_parallel, gather_output
        self._shares = list(shares.values())
        self.ranges = shares.get("", shares)
        self.local_ranges = {name: share[group.rank] for name, share in shares.items()}
        self.local_sizes = [len(mine) for mine in self.local_ranges.values()]
        set_overlap(self, gather=overlap_gather, scatter=overlap_scatter)
        use(self, backend)

    @property
    def local_range(self) -> range:
        """This rank's output features, for a layer that is not fused."""
        if "" not in self.local_ranges:
            raise ConfigError(
                f"This linear fuses {list(self.local_ranges)}. Use local_ranges, which has each."
            )
        return self.local_ranges[""]

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        return self._apply_with(x, self._with_grad_reduction("bias"))

    def _apply_with(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self._check_width(x, self.in_features)
        if not (self.sequence_parallel or torch.compiler.is_compiling() or self._source_checked):
            self._check_source(x)
        out = self._multiply("column", x, self._with_grad_reduction("weight"), bias, self._settings())
        return gather_features(out, self._shares, self.group) if self.gather_output else out

    def _check_source(self, x: Tensor) -> None:
        """Once, on the first input that has a graph."""
        if self.group.size > 1 and not _torch.in_backward() and expects_split_tokens(x, self.group):
            raise LayoutError(
                "This column linear has sequence_parallel=False, so all ranks have the same tokens. But the norm "
                f"or module before it sums its gradients over them, and would get {self.group.size} times too "
                "much. Give that one group=None, or give the linears sequence_parallel=True."
            )
        self._source_checked = x.grad_fn is not None


class RowParallelLinear(_Linear):
    """A linear layer whose input features are split across a group. The bias is whole on every rank.

    |          | plain          | sequence parallel  |
    |----------|----------------|--------------------|
    | input    | `[T, in / n]`  | `[T, in / n]`      |
    | output   | `[T, out]`     | `[T / n, out]`     |
    | forward  | one all-reduce | one reduce-scatter |
    | backward | nothing sent   | one all-gather     |

    The options are those of `ColumnParallelLinear`, but `unit` and `ranges` divide the input features and
    must equal those of the layer that feeds this one.

    Attributes:
        in_features: As given.
        out_features: As given.
        sequence_parallel: As given.
        group: The `Group`.
        ranges: Every rank's input features.
        local_range: This rank's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: GroupLike,
        sequence_parallel: bool = False,
        unit: int = 1,
        ranges: Sequence[range] | None = None,
        overlap_gather: bool = False,
        overlap_scatter: bool = False,
        backend: Choice = "native",
        init: Init | None = None,
        bias_init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        group = Group.of(group)
        require_positive(in_features=in_features, out_features=out_features)
        require_bool(bias=bias, sequence_parallel=sequence_parallel)
        require_bool(overlap_gather=overlap_gather, overlap_scatter=overlap_scatter)
        shares = split_ranges(in_features, group.size, unit=unit) if ranges is None else tuple(ranges)
        if check_ranges(shares, in_features, group.size):
            raise LayoutError(f"Input features held by two ranks would count twice, but ranges is {shares}.")
        default = Uniform(in_features**-0.5)
        box = box_along((out_features, in_features), 1, shares[group.rank])
        records = {
            "weight": Sharding((box,), split_over=(group,), init=init or default),
            "bias": Sharding.replicated((out_features,), init=bias_init or default) if bias else None,
        }
        super().__init__(records, copies=group if bias else None, device=device, dtype=dtype)
        self.in_features, self.out_features = in_features, out_features
        self.group, self.sequence_parallel = group, sequence_parallel
        self.ranges, self.local_range = shares, shares[group.rank]
        self._width = len(self.local_range)
        set_overlap(self, gather=overlap_gather, scatter=overlap_scatter)
        use(self, backend)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        advice = " It takes this rank's share of them, as a ColumnParallelLinear with the same unit gives."
        self._check_width(x, self._width, advice if self.group.size > 1 else "")
        weight, bias = self._with_grad_reduction("weight"), self._with_grad_reduction("bias")
        out = self._multiply("row", x, weight, bias, self._settings())
        if self.group.size > 1 and not torch.compiler.is_compiling() and not out.requires_grad:
            note_origin(out, self.group, "tokens" if self.sequence_parallel else "whole")
        return out
