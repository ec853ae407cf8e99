"""Turns hidden states into logits or a loss, with whatever module stands in the place of the head."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._autograd.linear import Settings, apply_linear, native_settings
from parallel_core._autograd.splits import mark_split_features
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.logical import declared_shardings
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, LayoutError
from parallel_core.tensor_parallel.linear import gather_features
from parallel_core.transformer.mlp import is_untouched


class _Logits(NamedTuple):
    """The logits of all the tokens, for this rank's even share of the classes over `group`."""

    local: Tensor
    classes: int
    group: Group


class OutputLayer:
    """A model's head, or else its embedding's table, for one call.

    Args:
        head: Any module that takes hidden states.
        embedding: Serves where there is no head.
        width: That of the hidden states.
        vocab_size: The config's. A head may have another number of classes.
        settings: The model's group, and whether that splits the tokens.
        bias: This rank's share of a bias for `vocab_size` classes. A head of another width goes without it.
        logit_scale: As for `tp.cross_entropy`.
        softcap: As for `tp.cross_entropy`.
    """

    def __init__(
        self,
        head: nn.Module | None,
        embedding: nn.Module | None,
        width: int,
        vocab_size: int,
        settings: Settings,
        bias: Tensor | None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._scale, self._softcap = logit_scale, softcap
        self._vocab_size, self._settings, self._bias = vocab_size, settings, bias
        tied = head is None or head is embedding or isinstance(head, tp.VocabParallelEmbedding)
        module: Any = _table_in(embedding if head is None else head, width) if tied else head
        self._module = module
        # An adapter or a hook on the head must see its call, at the price of holding local logits.
        self._fused = tied or (
            is_untouched(module, tp.ColumnParallelLinear)
            and module.group.size == settings.group.size
            and _is_even(module)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, classes]`, whole on every rank."""
        if self._fused:
            hidden, bias, classes, settings = self._operands(hidden)
            local, group = apply_linear("column", hidden, self._module.weight, bias, settings), settings.group
        else:
            local, classes, group = self._called(hidden)
        if self._softcap is not None:
            local = (local * (self._scale / self._softcap)).tanh_() * self._softcap
        elif self._scale != 1:
            local = local * self._scale
        return gather_features(local, [split_ranges(classes, group.size)], group)

    def loss(self, hidden: Tensor, targets: Tensor, *, reduction: Literal["sum", "none"]) -> Tensor:
        options: dict[str, Any] = {
            "logit_scale": self._scale,
            "softcap": self._softcap,
            "reduction": reduction,
        }
        if not self._fused:
            local, classes, group = self._called(hidden)
            return tp.cross_entropy(local, targets, vocab_size=classes, group=group, **options)
        hidden, bias, classes, settings = self._operands(hidden)
        return tp.linear_cross_entropy(
            hidden,
            self._module.weight,
            targets,
            vocab_size=classes,
            group=settings.group,
            bias=bias,
            sequence_parallel=settings.sequence_parallel,
            **options,
        )

    def _operands(self, hidden: Tensor) -> tuple[Tensor, Tensor | None, int, Settings]:
        """The input, bias, classes and settings of a product with the module's weight."""
        module, settings = self._module, self._settings
        linear = isinstance(module, tp.ColumnParallelLinear)
        classes = module.out_features if linear else module.num_embeddings
        if settings.group.size > 1 and (isinstance(module, nn.Embedding) or module.group.size == 1):
            hidden, settings = self._all_tokens(hidden), native_settings(Group())
        bias = self._bias_for(classes, settings.group)
        if linear and module.bias is not None:
            bias = module.bias if bias is None else module.bias + bias
        return hidden, bias, classes, settings

    def _called(self, hidden: Tensor) -> _Logits:
        head, (group, split_tokens, *_) = self._module, self._settings
        linears = [
            part
            for part in head.modules()
            if isinstance(part, tp.ColumnParallelLinear | tp.RowParallelLinear) and part.group.size > 1
        ]
        if linears and linears[0].sequence_parallel and not split_tokens:
            raise LayoutError(
                "The model has sequence_parallel=False. Give the same to the linears of its head."
            )
        if linears and split_tokens and not linears[0].sequence_parallel:
            hidden, split_tokens = self._all_tokens(hidden), False
        out = head(hidden)
        gathered = out.shape[0] != hidden.shape[0]
        last = linears[-1] if linears else None
        if isinstance(last, tp.ColumnParallelLinear) and not last.gather_output:
            logits = _from_column(out, last)
        elif last is None and group.size > 1 and self._gives_vocabulary_share(out, gathered):
            mark_split_features(out)
            logits = _Logits(out, self._vocab_size, group)
        else:
            out = self._all_tokens(out) if split_tokens and not gathered else out
            logits = _Logits(out, out.shape[-1], Group())
        bias = self._bias_for(logits.classes, logits.group)
        return logits if bias is None else _Logits(logits.local + bias, logits.classes, logits.group)

    def _gives_vocabulary_share(self, out: Tensor, gathered: bool) -> bool:
        """Whether a head with no linear of ours splits the vocabulary by its own means."""
        group = self._settings.group
        if out.shape[-1] != len(split_ranges(self._vocab_size, group.size)[group.rank]):
            return False
        records = declared_shardings(self._module).values()
        return gathered or any(each.size > 1 for record in records for each in record.split_over)

    def _all_tokens(self, x: Tensor) -> Tensor:
        return tp.gather_tokens(x, self._settings.group) if self._settings.sequence_parallel else x

    def _bias_for(self, classes: int, group: Group) -> Tensor | None:
        ours = self._settings.group
        if self._bias is None or classes != self._vocab_size:
            return None
        if group.size == ours.size:
            return self._bias
        return gather_features(self._bias, [split_ranges(classes, ours.size)], ours)


def _table_in(embedding: nn.Module | None, width: int) -> nn.Module:
    """An adapter around a tied embedding changes the lookup, and leaves the output layer its table."""
    for kind in (tp.VocabParallelEmbedding, nn.Embedding):
        for part in () if embedding is None else embedding.modules():
            if isinstance(part, kind) and part.embedding_dim == width:
                return part
    raise ConfigError(
        f"The model has no head, and its embedding, a {type(embedding).__name__}, holds no table of width {width} "
        "to serve as one. Set model.head."
    )


def _is_even(linear: tp.ColumnParallelLinear) -> bool:
    whole = linear.out_features
    return isinstance(whole, int) and linear.ranges == split_ranges(whole, linear.group.size)


def _from_column(out: Tensor, linear: tp.ColumnParallelLinear) -> _Logits:
    if out.shape[-1] != sum(linear.local_sizes):
        raise LayoutError(
            f"The head gives {out.shape[-1]} features, but its last parallel linear gives this rank "
            f"{sum(linear.local_sizes)}. Let the head end with that linear, or give the linear gather_output=True."
        )
    mark_split_features(out)
    if _is_even(linear):
        return _Logits(out, linear.out_features, linear.group)  # type: ignore[arg-type]
    whole = gather_features(out, linear._shares, linear.group)
    return _Logits(whole, whole.shape[-1], Group())
