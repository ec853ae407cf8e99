"""One transformer layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._autograd.adapters import with_present_adapters
from parallel_core._autograd.offload import is_pending, offload_activations
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.inner_dropout import inner_sites
from parallel_core._weights.undeclared import Region
from parallel_core.attention import Cache, Memory, Sequences
from parallel_core.attention.sequences import given_or_plain
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError, LayoutError, require_choice
from parallel_core.moe import Experts, MoE, MoEOutput
from parallel_core.moe.layer import TokenInfo
from parallel_core.moe.wrapped import call_with_tokens
from parallel_core.tensor_parallel.norms import Gain
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.mlp import MLP, is_untouched
from parallel_core.transformer.residual import (
    Unsummed,
    linear_dtype,
    local_share,
    make_norm,
    norm_and_sum,
    whole_tokens,
)

Recompute: TypeAlias = Literal["none", "selective", "full"]
NormOrder: TypeAlias = Literal["pre", "post", "sandwich", "output"]
# The MLP's branch, the residual that it has yet to join, and from experts the other fields of `MoEOutput`.
_LastBranch: TypeAlias = tuple[Tensor, Tensor, tuple[Any, ...]]
_Replay: TypeAlias = tuple[Tensor | None, bool]  # The call's `expert_ids` and `return_expert_ids`.


def chained(blocks: Sequence[nn.Module], *, to_norm: bool = False) -> list[Callable[..., Any]]:
    """The blocks, for calls in which each takes the last one's output, and with `to_norm` `norm_and_sum` the end.

    A block hands on an `Unsummed` only where nobody else sees what passes between the two.
    """
    if torch.compiler.is_compiling():
        return list(blocks)
    plain = [is_untouched(block, Block) for block in blocks]
    # Full recompute would keep both terms in place of their sum.
    takes = [
        ours and block.norm_order in ("pre", "sandwich") and block._recompute != "full"
        for block, ours in zip(blocks, plain, strict=True)
    ]
    return [
        partial(block, _leave_sum=True) if ours and taken else block
        for block, ours, taken in zip(blocks, plain, [*takes[1:], to_norm], strict=False)
    ]


class Block(nn.Module):
    """Attention, optional cross attention and an MLP, each a branch `f` beside the residual stream `x`.

    It takes its group, width, device, dtype and sequence parallelism from `attention`. With sequence
    parallelism, forward runs 2 all-gathers and 2 reduce-scatters, and backward 4 and 2, beside the small
    all-reduces of the norms' gradients. Without it, each direction runs 2 all-reduces.

    Args:
        attention: An `Attention`, or any other `Mixer`. Its logical name is `attention` either way.
        mlp: An `MLP`, or any module that takes and returns hidden states laid out in the same way. With a
            `moe.MoE`, the block returns a `moe.MoEOutput` whose `output` is the hidden states. Every
            `MoE` inside a module of your own is told of the padding, the sequences and the targets.
        cross_attention: An `Attention(cross=True)`, which reads the `memory` of each call.
        norm_order: `"pre"` for `x + f(norm(x))`; `"post"` for `norm(x + f(x))`, as in BERT; `"sandwich"` for
            `x + output_norm(f(norm(x)))`, as in Gemma 2; `"output"` for `x + output_norm(f(x))`, as in OLMo 2.
            The last two take no cross attention.
        post_norm: Short for `norm_order="post"`.
        norm: `"layer"` or `"rms"`.
        norm_gain: As for `tensor_parallel.SequenceParallelRMSNorm`.
        norm_eps: The norms' epsilon.
        residual_scale: A factor on each branch, as it joins the residual.
        dropout: The probability of dropping an element of a branch, before it joins the residual.
        recompute: What backward computes again in place of keeping it. `"selective"`: the norms' outputs and the
            activation's output, but no linear. `"full"`: all but the
            input. Gradients and dropout masks are the same in every mode. It can be changed at any time.
        offload: Whether what the block keeps for backward waits in pinned host memory, as under
            `offload_activations`. It can be changed at any time.
    """

    offload = False

    def __init__(
        self,
        attention: Any,
        mlp: nn.Module,
        *,
        cross_attention: Attention | None = None,
        norm_order: NormOrder = "pre",
        post_norm: bool = False,
        norm: Literal["layer", "rms"] = "layer",
        norm_gain: Gain = "weight",
        norm_eps: float = 1e-5,
        residual_scale: float = 1.0,
        dropout: float = 0.0,
        recompute: Recompute = "none",
        offload: bool = False,
    ) -> None:
        super().__init__()
        require_choice("offload", offload, (False, True))
        group, sequence_parallel = attention.group, attention.sequence_parallel
        for part in (mlp, cross_attention):
            if isinstance(part, MLP | MoE | Attention):
                theirs = part.tp_group if isinstance(part, MoE) else part.group
                same_group = theirs == group or theirs.size == group.size == 1
                if not same_group or part.sequence_parallel != sequence_parallel:
                    raise ConfigError(
                        "A block's parts must have the same group (for an MoE, its tp_group) and the same "
                        "sequence_parallel."
                    )
        require_choice("norm_order", norm_order, get_args(NormOrder))
        on_inputs, on_outputs = norm_order != "output", norm_order in ("sandwich", "output")
        if on_outputs and (post_norm or cross_attention is not None):
            raise ConfigError(f"norm_order={norm_order!r} goes with neither post_norm nor cross_attention.")
        like = next(chain(attention.parameters(), mlp.parameters()))
        self._region = Region(Group.of(group), sequence_parallel)
        placed: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        norms = partial(
            make_norm, norm, attention.hidden, norm_eps, group, sequence_parallel, norm_gain, **placed
        )
        dropouts = partial(Dropout, dropout, group=group, sequence_parallel=sequence_parallel)
        if on_inputs:
            self.attention_norm = norms()
        self.attention = attention
        if on_outputs:
            self.attention_output_norm = norms()
        self.attention_dropout = dropouts()
        self.cross_attention = cross_attention
        if cross_attention is not None:
            self.cross_attention_norm = norms()
            self.cross_attention_dropout = dropouts()
        if on_inputs:
            self.mlp_norm = norms()
        self.mlp = mlp
        if on_outputs:
            self.mlp_output_norm = norms()
        self.mlp_dropout = dropouts()
        self.norm_order = "post" if post_norm else norm_order
        self.residual_scale, self.recompute, self.offload = residual_scale, recompute, offload

    @partial(_torch.run_eagerly, callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not in `forward`, so that the copies stay outside the graph of a compiled block.
        if not self.offload and (torch.compiler.is_compiling() or not is_pending()):
            return super().__call__(*args, **kwargs)
        with offload_activations(_device_of(args, kwargs), enabled=self.offload):
            return super().__call__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("attention", "cross_attention", "mlp") and isinstance(value, nn.Module):
            self._check_part(name, value)
        super().__setattr__(name, value)

    def _check_part(self, name: str, part: nn.Module) -> None:
        """Refuse a part that would take a share of the tokens for all of them, or the reverse."""
        inside = [each for each in part.modules() if not isinstance(each, Dropout)]
        if name == "attention":  # A mixer speaks for itself. A wrapper is as good as the mixer in it.
            speakers = [part] if hasattr(part, "sequence_parallel") else inside
            self._context_parallel = any(getattr(each, "context_parallel", False) for each in speakers)
        split, kind = self._region.split_tokens, type(part).__name__
        if self._region.group.size == 1:
            return
        if split and name != "mlp" and not any(getattr(each, "sequence_parallel", False) for each in inside):
            raise LayoutError(
                f"As this block's {name}, {kind} would see only this rank's share of the tokens. Gather them in "
                "it and set its sequence_parallel = True, or build the model with sequence_parallel=False."
            )
        for each in part if isinstance(part, nn.Sequential) else [part]:
            if isinstance(each, MLP | MoE | Attention | tp.ColumnParallelLinear | tp.RowParallelLinear):
                group = each.tp_group if isinstance(each, MoE) else each.group
                if group.size > 1 and each.sequence_parallel != split:
                    raise LayoutError(
                        f"This block has sequence_parallel={split}. Give the same to the {type(each).__name__} "
                        f"that is its {name}."
                    )
            elif isinstance(part, nn.Sequential) and not type(each).__module__.startswith("torch."):
                break  # It may gather the tokens for what follows.

    @property
    def recompute(self) -> Recompute:
        """The recompute mode."""
        return self._recompute

    @recompute.setter
    def recompute(self, mode: Recompute) -> None:
        require_choice("recompute", mode, get_args(Recompute))
        self._recompute = mode
        for part in self.modules():
            if isinstance(part, MLP | Experts):
                part.selective = mode == "selective"

    def forward(
        self,
        x: Tensor,
        sequences: Sequences | None = None,
        *,
        memory: Memory | None = None,
        expert_ids: Tensor | None = None,
        return_expert_ids: bool = False,
        _keys: tuple[Tensor | None, ...] = (),
        _leave_sum: bool = False,
    ) -> Tensor | MoEOutput:
        """Apply the layer. `sequences` and `memory` are as for `Attention`, and the other two as for `moe.MoE`."""
        sequences, mode, replay = given_or_plain(sequences), self._recompute, (expert_ids, return_expert_ids)
        if not _keys and self._region.has_undeclared(self):
            return self._region.run(self, self._again, x, sequences, memory, replay)
        self._check_call(sequences._is_split, memory)
        (keys,) = _keys or (self._dropout_keys(x.residual if isinstance(x, Unsummed) else x, sequences),)
        if mode == "full" and not _keys:
            run = with_present_adapters(self, self._again)
            return recompute.checkpoint_layers(self, run, x, sequences, memory, replay, keys)
        if keys is not None:
            self._offer_keys(keys, memory)
        if self.norm_order == "post":
            return self._post_norm(x, sequences, memory, keys, replay)
        if self.norm_order == "pre":
            selective, norm, mixer = mode == "selective", self.attention_norm, self.attention
            normed, x = norm_and_sum(norm, x, selective, mixer)
            with self._reading(norm, normed := self._cast(norm, normed), x), _using(sequences.cache, mixer):
                out, dropout = mixer(normed, sequences, dropout_keys=keys), self.attention_dropout
            if self.cross_attention is not None:
                norm = self.cross_attention_norm
                normed, x = norm_and_sum(norm, self._joined(dropout, out, x, keys), selective)
                with self._reading(norm, normed := self._cast(norm, normed), x):
                    out = self.cross_attention(normed, sequences, memory=memory, dropout_keys=keys)
                dropout = self.cross_attention_dropout
            norm = self.mlp_norm
            normed, x = norm_and_sum(
                norm, self._joined(dropout, out, x, keys), selective, self._modules["mlp"]
            )
            with self._reading(norm, normed := self._cast(norm, normed), x):
                out, statistics = self._feed_forward(normed, sequences, keys, replay)
        elif self.norm_order == "sandwich":
            out, x, statistics = self._sandwich_norm(x, sequences, keys, replay)
        else:
            out, x, statistics = self._output_norm(x, sequences, keys, replay)
        hidden: Any = self._joined(self.mlp_dropout, out, x, keys, now=not _leave_sum)
        return MoEOutput(hidden, *statistics) if statistics else hidden

    # A region around this block leaves it to itself, unless a subclass has another.
    _forward_in_region = forward

    def _again(
        self, x: Tensor, sequences: Sequences, memory: Memory | None, replay: _Replay, *keys: Tensor | None
    ) -> Any:
        """`forward` once more: inside the region, or with the first pass's `keys` inside full recompute."""
        ids, return_ids = replay
        return Block.forward(
            self, x, sequences, memory=memory, expert_ids=ids, return_expert_ids=return_ids, _keys=keys
        )

    def _sandwich_norm(
        self, x: Tensor, sequences: Sequences, keys: Tensor | None, replay: _Replay
    ) -> _LastBranch:
        selective, norm, mixer = self._recompute == "selective", self.attention_norm, self.attention
        normed, x = norm_and_sum(norm, x, selective, mixer)
        with self._reading(norm, normed := self._cast(norm, normed), x), _using(sequences.cache, mixer):
            out = mixer(normed, sequences, dropout_keys=keys)
        joined = self._joined(self.attention_dropout, self.attention_output_norm(out), x, keys)
        norm = self.mlp_norm
        normed, x = norm_and_sum(norm, joined, selective, self._modules["mlp"])
        with self._reading(norm, normed := self._cast(norm, normed), x):
            out, statistics = self._feed_forward(normed, sequences, keys, replay)
        return self.mlp_output_norm(out), x, statistics

    def _output_norm(
        self, x: Tensor, sequences: Sequences, keys: Tensor | None, replay: _Replay
    ) -> _LastBranch:
        norm = self.attention_output_norm
        with _using(sequences.cache, self.attention):
            out = self.attention(x.to(linear_dtype(norm, x)), sequences, dropout_keys=keys)
        summed: Any = self._joined(self.attention_dropout, norm(out), x, keys, now=True)
        norm = self.mlp_output_norm
        out, statistics = self._feed_forward(summed.to(linear_dtype(norm, summed)), sequences, keys, replay)
        return norm(out), summed, statistics

    def _post_norm(
        self, x: Tensor, sequences: Sequences, memory: Memory | None, keys: Tensor | None, replay: _Replay
    ) -> Tensor | MoEOutput:
        selective, norm = self._recompute == "selective", self.attention_norm
        with _using(sequences.cache, self.attention):
            out = self.attention(x, sequences, dropout_keys=keys)
        x, summed = norm_and_sum(norm, self._joined(self.attention_dropout, out, x, keys), selective)
        if self.cross_attention is not None:
            with self._reading(norm, normed := self._cast(norm, x), summed):
                out = self.cross_attention(normed, sequences, memory=memory, dropout_keys=keys)
            norm = self.cross_attention_norm
            x, summed = norm_and_sum(
                norm, self._joined(self.cross_attention_dropout, out, x, keys), selective
            )
        with self._reading(norm, normed := self._cast(norm, x), summed):
            out, statistics = self._feed_forward(normed, sequences, keys, replay)
        x, _ = norm_and_sum(self.mlp_norm, self._joined(self.mlp_dropout, out, x, keys))
        return MoEOutput(x, *statistics) if statistics else x

    def flops(self, length: float, memory_length: float | None = None) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together."""
        for part in (self.attention, self.mlp):
            if not hasattr(part, "flops"):
                raise ConfigError(f"Pipelines and MFU need a method flops(length) of {type(part).__name__}.")
        cross = 0 if self.cross_attention is None else self.cross_attention.flops(length, memory_length)
        return self.attention.flops(length) + cross + self.mlp.flops(length)  # type: ignore[operator]

    def _check_call(self, split: bool, memory: Memory | None) -> None:
        if memory is not None and self.cross_attention is None:
            raise InputError("This block has no cross attention, so it takes no memory.")
        if memory is None and self.cross_attention is not None:
            raise InputError("This block has cross attention, so it needs a memory.")
        if split and not self._context_parallel:
            raise LayoutError(
                f"{type(self.attention).__name__} would see only this rank's part of each sequence. Use cp=1, or "
                "set context_parallel = True on a mixer that handles SplitSequences."
            )

    def _dropout_keys(self, x: Tensor, sequences: Sequences) -> Tensor | None:
        """One key for each token of all ranks, drawn once for all the dropout sites and outside any recompute."""
        if not self.training or not _drops(self):
            return None
        return sequences._keys_for(self.attention_dropout, whole_tokens(x, self.attention_dropout), x.device)

    def _offer_keys(self, keys: Tensor, memory: Memory | None) -> None:
        """For dropout inside linears, as an adapter's. It is part of what full recompute runs again."""
        for site in inner_sites(self):
            site.offered = keys, local_share(keys, self.attention_dropout)
        if memory is not None and isinstance(reader := getattr(self.cross_attention, "kv", None), nn.Module):
            for site in inner_sites(reader):
                tokens = whole_tokens(memory.hidden, self.attention_dropout)
                site.offered = (memory.sequences._keys_for(site, tokens, memory.hidden.device),)

    def _joined(
        self, dropout: Dropout, branch: Tensor, residual: Tensor, keys: Tensor | None, *, now: bool = False
    ) -> Tensor | Unsummed:
        """`residual + dropout(scale * branch)`. Dropout's kernel does the add, and the compiler fuses it by itself."""
        if self.residual_scale != 1:
            branch = branch * self.residual_scale
        if (
            now
            or torch.compiler.is_compiling()
            or dropout._active
            or branch.shape != residual.shape
            or not is_untouched(dropout, Dropout)
        ):
            return dropout(branch, local_share(keys, dropout), residual=residual)
        return Unsummed(branch, residual)

    def _cast(self, norm: nn.Module, normed: Tensor) -> Tensor:
        """Under autocast, the 16-bit copy is the tensor that the next linear will save."""
        dtype = linear_dtype(norm, normed)
        return (
            normed
            if normed.dtype == dtype
            else recompute.cheap(self._recompute == "selective", _cast, normed, dtype)
        )

    def _reading(self, norm: nn.Module, normed: Tensor, source: Tensor) -> AbstractContextManager[Any]:
        """The context of a branch that reads `norm(source)`, which selective recompute does not keep."""
        if self._recompute != "selective":
            return nullcontext()
        return recompute.discard_output(True, normed, partial(_normed, norm, normed.dtype), source)

    def _feed_forward(
        self, x: Tensor, sequences: Sequences, keys: Tensor | None, replay: _Replay
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """The MLP's output, and from experts the other fields of `MoEOutput`."""
        mlp = self.mlp  # It may have been wrapped or replaced since construction.
        parts = [mlp] if type(mlp) is MLP else [m for m in mlp.modules() if isinstance(m, MLP | MoE)]
        arguments: dict[str, Any] = {}
        if parts and isinstance(parts[0], MLP) and parts[0].dropout is not None:
            arguments = {"dropout_keys": keys}
        layers = [part for part in parts if isinstance(part, MoE)]
        if len(layers) != 1 and (replay[0] is not None or replay[1]):
            raise InputError(f"expert_ids are those of one MoE, but this block's mlp holds {len(layers)}.")
        if layers:
            out = call_with_tokens(mlp, layers, x, self._token_info(x, sequences, replay), **arguments)
        else:
            out = mlp(x, **arguments)
        return (out.output, tuple(out[1:])) if isinstance(out, MoEOutput) else (out, ())

    def _token_info(self, x: Tensor, sequences: Sequences, replay: _Replay) -> TokenInfo:
        tokens = whole_tokens(x, self.mlp_dropout)
        ids, count, valid, targets = sequences._remember(
            ("membership", tokens, x.device),
            lambda: (*sequences._membership(tokens, x.device), sequences._target_mask(tokens, x.device)),
        )
        valid, ids, targets = (local_share(each, self.mlp_dropout) for each in (valid, ids, targets))
        return TokenInfo(valid, ids, count, targets, *replay)

    def extra_repr(self) -> str:
        return f"recompute={self._recompute!r}" + (", offload=True" if self.offload else "")


@partial(_torch.run_eagerly, callees=True)
def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    x = args[0] if args else kwargs.get("x")
    if not isinstance(x, Tensor | Unsummed):
        raise InputError(f"A block's first argument is its hidden states, but it got {type(x).__name__}.")
    return x.residual.device if isinstance(x, Unsummed) else x.device


def _drops(module: nn.Module) -> bool:
    """Whether any dropout site inside is active. `modules()` would take longer, since it builds names."""
    for part in module._modules.values():
        if part is not None and (
            part._active if isinstance(part, Dropout) else part._modules and _drops(part)
        ):
            return True
    return False


def _using(cache: Cache | None, mixer: nn.Module) -> AbstractContextManager[Any]:
    return nullcontext() if cache is None else cache._required_by(mixer)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _normed(norm: nn.Module, dtype: torch.dtype, x: Tensor) -> Tensor:
    return norm(x).to(dtype)
