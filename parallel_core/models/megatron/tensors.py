"""Which part of which of megatron-core's tensors each logical tensor is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_core._geometry.regions import Region, Shape
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES
from parallel_core.errors import CheckpointError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import Family, Stored
from parallel_core.models.huggingface.weights import StoredWeights
from parallel_core.models.megatron.folder import ChunkedTensor, TorchDist

EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_MAX_TENSORS = 500_000
_STACKS = ("decoder.layers.", ".experts.experts.")
_KINDS = ("weight", "bias")
_MLPS = {"mlp.": "mlp.", "mlp.shared.": "mlp.shared_experts.", "mlp.experts.{}.": "mlp.experts.experts.{}."}


def _in_layers(entries: Mapping[str, str | Stored]) -> dict[str, str | Stored]:
    def moved(entry: Stored) -> Stored:
        return Stored("decoder.layers.{}." + entry.key, part=entry.part, groups=entry.groups)

    return {"layers.{}." + n: moved(Stored(e) if isinstance(e, str) else e) for n, e in entries.items()}


def _kv_heads(config: DecoderConfig) -> int:
    return config.kv_heads or config.heads


_LAYER: dict[str, str | Stored] = {
    **{f"attention_norm.{kind}": f"self_attention.linear_qkv.layer_norm_{kind}" for kind in _KINDS},
    **{
        f"attention.{name}": Stored("self_attention.linear_qkv", part=part, groups=_kv_heads)
        for part, name in enumerate(("q", "gate", "k", "v"))
    },
    **{f"attention.{name}_norm": f"self_attention.{name}_layernorm" for name in "qk"},
    "attention.sinks": "self_attention.core_attention.softmax_offset",
    "attention.out": "self_attention.linear_proj",
    **{f"mlp_norm.{kind}": f"mlp.linear_fc1.layer_norm_{kind}" for kind in _KINDS},
    **{f"{ours}gate": Stored(f"{theirs}linear_fc1", part=0) for ours, theirs in _MLPS.items()},
    **{f"{ours}up": Stored(f"{theirs}linear_fc1", part=1) for ours, theirs in _MLPS.items()},
    **{f"{ours}down": f"{theirs}linear_fc2" for ours, theirs in _MLPS.items()},
    "mlp.router.weight": "mlp.router.weight",
    "mlp.router.logit_bias": "mlp.router.bias",
    "mlp.router.bias": "mlp.router.expert_bias",
    "mlp.shared_gate.weight": "mlp.shared_experts.gate_weight",
}
# Transformer Engine has no linear before the experts to fold a norm into, and `singleton_local_shards` stores the
# halves of a gated linear apart.
_ALTERNATIVES = {"attention_norm": "input_layernorm", "mlp_norm": "pre_mlp_layernorm"} | {
    f"{ours}{name}.{kind}": f"{theirs}linear_fc1.{kind}_{half}"
    for ours, theirs in _MLPS.items()
    for name, half in (("gate", "w"), ("up", "v"))
    for kind in _KINDS
}
_GPT = Family(
    "megatron-core",
    "GPTModel",
    fields={},
    tensors={
        "embedding": "embedding.word_embeddings",
        "positions": "embedding.position_embeddings",
        **_in_layers(_LAYER),
        "norm": "decoder.final_layernorm",
        "head": "output_layer",
    },
    alternatives=_in_layers(_ALTERNATIVES),
)


class _Entry:
    """One layer's or expert's entry of a stored tensor, which reads what is indexed."""

    def __init__(self, key: str, tensor: ChunkedTensor, stack: Shape) -> None:
        self.key, self._tensor, self._stack = key, tensor, stack
        self.shape, self.dtype = list(tensor.shape[len(stack) :]), DTYPE_NAMES[tensor.dtype]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        size = tuple(span.stop - span.start for span in index)
        start = (*self._stack, *(span.start for span in index))
        return self._tensor.read(Region(start, (1,) * len(self._stack) + size)).view(size)


def _stacks(key: str) -> list[str]:
    """The parts of a key that lack their index. Each stands for a leading dimension of the tensor."""
    return [part for part in _STACKS if part in key and not key.partition(part)[2][:1].isdigit()]


def _unstacked(checkpoint: TorchDist) -> Iterator[_Entry]:
    counts = {key: tensor.shape[: len(_stacks(key))] for key, tensor in checkpoint.weights.items()}
    if (total := sum(math.prod(max(n, 1) for n in each) for each in counts.values())) > _MAX_TENSORS:
        raise CheckpointError(
            f"{checkpoint.path} has {total:,} tensors in its layers and experts; the limit is {_MAX_TENSORS:,}."
        )
    for key, tensor in checkpoint.weights.items():
        for stack in itertools.product(*(range(max(n, 1)) for n in counts[key])):
            name = key
            for part, index in zip(_stacks(key), stack, strict=False):
                name = name.replace(part, f"{part}{index}.", 1)
            if not math.prod(tensor.shape):
                raise CheckpointError(f"{checkpoint.path} holds an empty tensor as {key}.")
            yield _Entry(name, tensor, stack)


class MegatronWeights(StoredWeights):
    """A checkpoint's weights, without the rows that pad the vocabulary."""

    def __init__(self, checkpoint: TorchDist, config: DecoderConfig) -> None:
        entries: dict[str, Any] = {}
        for entry in _unstacked(checkpoint):
            if entries.setdefault(entry.key, entry) is not entry:
                raise CheckpointError(f"{checkpoint.path} holds {entry.key} twice: alone, and in a stack.")
            if entry.key in (EMBEDDING, _HEAD) and entry.shape:
                entry.shape[0] = min(entry.shape[0], config.vocab_size)
        super().__init__(str(checkpoint.path), entries, config, _GPT)

    def _read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """Group by group. The stored rows that lie between are those of the other projections."""
        place, (rows, *columns) = self.places[name], index
        share, parts = len(place.rows), []
        for group in range(rows.start // share, -(-rows.stop // share)):
            shift = place.rows.start + group * (place.group_rows - share)
            first, stop = max(rows.start, group * share), min(rows.stop, (group + 1) * share)
            parts.append(self.tensors[place.key][(slice(first + shift, stop + shift), *columns)])
        return parts[0] if len(parts) == 1 else torch.cat(parts)
