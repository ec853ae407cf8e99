"""Where PEFT keeps the factors of each logical linear. It follows from the family's table of weights.

PEFT has one adapter for each weight of `transformers`, which may fuse several linears and stack experts. Separate
adapters become one whose rank is the sum of theirs, with the A's joined and a block-diagonal B.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from parallel_core._weights.logical import held_tensors
from parallel_core.lora.applying import logical_weights
from parallel_core.models.building import skeleton
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import get_family
from parallel_core.models.families._configs import exported_config, write_config
from parallel_core.models.families._tensors import Place, TensorTable

# PEFT takes a stack for `[experts, out, in]` unless its module says otherwise, which these families' do not.
_UNDECLARED_TRANSPOSES = {"llama4_text"}


@dataclass(frozen=True)
class Part:
    """One linear in a weight: its name for `lora`, its rows, and its logical name in each matrix of the stack."""

    linear: str
    place: Place
    outputs: int
    stems: list[str]

    def rows_of(self, b: Tensor) -> Tensor:
        return self.place.read(b, (slice(0, self.outputs), slice(None), slice(None)))


@dataclass(frozen=True)
class Weight:
    """A weight of `transformers`. Here its A is `[count, rank, inputs]`, and its B `[outputs, count, rank]`.

    Attributes:
        name: Its module's; for a stack, the parameter's.
        swapped: PEFT adapts its transpose, so that A and B trade places.
    """

    name: str
    stacked: bool
    transposed: bool
    swapped: bool
    inputs: int
    parts: list[Part]

    @property
    def count(self) -> int:
        return len(self.parts[0].stems)

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    def stored_shapes(self, rank: int, swapped: bool) -> list[list[int]]:
        inputs, outputs = (self.outputs, self.inputs) if swapped else (self.inputs, self.outputs)
        return [[self.count * rank, inputs], [outputs, self.count * rank]]

    def from_stored(self, a: Tensor, b: Tensor, swapped: bool) -> tuple[Tensor, Tensor]:
        if swapped:
            return (
                rearrange(b, "inputs (rank count) -> count rank inputs", count=self.count),
                rearrange(a, "(count rank) outputs -> outputs count rank", count=self.count),
            )
        return (
            rearrange(a, "(count rank) inputs -> count rank inputs", count=self.count),
            rearrange(b, "outputs (rank count) -> outputs count rank", count=self.count),
        )

    def to_stored(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if self.swapped:
            return (
                rearrange(b, "outputs count rank -> (count rank) outputs"),
                rearrange(a, "count rank inputs -> inputs (rank count)"),
            )
        return a.flatten(0, 1), rearrange(b, "outputs count rank -> outputs (rank count)")

    def joined(self, factors: Sequence[tuple[Part, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """One A and B from those of some parts. Parts with one A, as they come from PEFT, share it again."""
        shared = all(torch.equal(a, factors[0][1]) for _, a, _ in factors)
        whole_a = factors[0][1] if shared else torch.cat([a for _, a, _ in factors], 1)
        whole_b, first = whole_a.new_zeros(self.outputs, *whole_a.shape[:2]), 0
        for part, _, b in factors:
            columns = whole_b[..., first : first + b.shape[-1]]
            with part.place.writing(columns, tuple(b.shape)) as target:
                target.copy_(b)
            first += 0 if shared else b.shape[-1]
        return whole_a, whole_b

    def ranks_of_parts(self, b: Tensor, usual: int) -> list[tuple[Part, slice]]:
        """The share of the rank that each part needs: all, unless `joined` made B from adapters of the `usual` rank."""
        blocks, rest = divmod(b.shape[-1], usual)
        if not rest and 1 <= blocks <= len(self.parts) > 1:
            used = [
                part.rows_of(b).unflatten(-1, (blocks, usual)).any((0, 1, 3)).tolist() for part in self.parts
            ]
            kept = [
                pair for pair in zip(self.parts, used, strict=True) if blocks == len(used) or any(pair[1])
            ]
            strays = [flag for i, (_, flags) in enumerate(kept) for j, flag in enumerate(flags) if i != j]
            if len(kept) == blocks and not any(strays):
                return [(part, slice(i * usual, (i + 1) * usual)) for i, (part, _) in enumerate(kept)]
        return [(part, slice(0, b.shape[-1])) for part in self.parts]


class _InMemory(TensorTable):
    """PEFT sees the modules of `transformers`, which stack experts that its files keep apart."""

    def locate(self, name: str) -> Place | None:
        return self._look_up(self.family.alternatives, name) or super().locate(name)


class AdapterLayout:
    """The weights that can have an adapter in a model of this config.

    Attributes:
        table: The family's.
        weights: By name, as PEFT has them now.
        older: As it had them with `transformers` 4, where each expert's linears were modules.
    """

    def __init__(self, config: Any) -> None:
        if isinstance(config, DecoderConfig):  # No family has two heads, and a value head takes no adapter.
            config = replace(config, lm_head=True, value_outputs=0)
        whole = skeleton(config, None, None, {})
        if config.family:
            family = get_family(config.family)
        else:
            held = [
                entry
                for entry in held_tensors(whole)
                if entry.persistent and not entry.name.startswith("mtp.")
            ]
            shapes = {box.name: box.shape for entry in held for box in entry.declared.boxes}
            family = write_config(exported_config(config), shapes, None)[1]
        self.table, linears = TensorTable(family, config), logical_weights(whole)
        self.weights = _weights(_InMemory(family, config), linears)
        self.older = _weights(self.table, linears) if family.alternatives else {}


def _weights(table: TensorTable, linears: Mapping[str, tuple[str, tuple[int, ...]]]) -> dict[str, Weight]:
    shapes = {f"{stem}.weight": shape for stem, (_, shape) in linears.items() if table.key(f"{stem}.weight")}
    by_key: dict[str, dict[int, list[tuple[Place, str]]]] = defaultdict(lambda: defaultdict(list))
    for name, place in table.lay_out(shapes)[0].items():
        by_key[place.key][place.part].append((place, name.removesuffix(".weight")))
    weights = {}
    for key, members in by_key.items():
        parts = []
        for _, stack in sorted(members.items()):
            stems = [stem for _, stem in sorted(stack, key=lambda member: member[0].stack)]
            place, (linear, (outputs, inputs)) = stack[0][0], linears[stems[0]]
            parts.append(Part(linear, place._replace(stack=(), transposed=False), outputs, stems))
        name, stacked = key if place.stack else key.removesuffix(".weight"), bool(place.stack)
        swapped = stacked and place.transposed and table.family.model_type in _UNDECLARED_TRANSPOSES
        weights[name] = Weight(name, stacked, place.transposed, swapped, inputs, parts)
    return weights
