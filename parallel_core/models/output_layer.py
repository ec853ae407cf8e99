"""Turns hidden states into logits or a loss, with whatever module stands in the place of the head."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._autograd.linear import Settings, apply_linear, native_settings
from parallel_core._autograd.splits import mark_split_features
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.logical import declared_shardings
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, LayoutError
from parallel_core.tensor_parallel.linear import gather_features
from parallel_core.tensor_parallel.losses import vocab_shard
from parallel_core.transformer.mlp import is_untouched
from parallel_kernels.divergence import Divergence
from parallel_kernels.objective import LogitsLoss, checked_transform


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
        logit_scale: float,
        softcap: float | None,
    ) -> None:
        self._scale, self._softcap = logit_scale, softcap
        self._vocab_size, self._settings, self._bias = vocab_size, settings, bias
        self.shards = settings.group if settings.sequence_parallel else Group()  # They divide the tokens.
        tied = head is None or head is embedding or isinstance(head, tp.VocabParallelEmbedding)
        module: Any = _table_in(embedding if head is None else head, width) if tied else head
        self._module = module
        # An adapter or a hook on the head must see its call, at the price of holding local logits.
        self._fused = tied or (
            is_untouched(module, tp.ColumnParallelLinear)
            and module.group.size == settings.group.size
            and _is_even(module)
        )

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """`[tokens, classes]`, whole on every rank."""
        local, classes, group = self._local_logits(hidden)
        if self._softcap is not None:
            local = (local * (self._scale / self._softcap)).tanh_() * (self._softcap / temperature)
        elif self._scale != temperature:
            local = local * (self._scale / temperature)
        return gather_features(local, [split_ranges(classes, group.size)], group)

    def loss(self, hidden: Tensor, targets: Tensor, **options: Any) -> Any:
        """What `tp.cross_entropy` returns for these options, with the loss summed."""
        options |= {"logit_scale": self._scale, "softcap": self._softcap, "reduction": "sum"}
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

    def divergence(
        self, hidden: Tensor, teacher: OutputLayer, teacher_hidden: Tensor, mask: Tensor, temperature: float
    ) -> Tensor:
        """KL(teacher || self), summed where `mask` is true. `teacher_hidden` holds all the tokens."""
        if teacher._fused and is_dtensor(teacher._module.weight):
            teacher._module = _unsharded(teacher._module, teacher_hidden)
        if not (
            self._fused and teacher._fused and teacher._product()[2].size in (1, self._product()[2].size)
        ):
            return self._divergence_of_logits(hidden, teacher, teacher_hidden, mask, temperature)
        hidden, bias, classes, settings = self._operands(hidden)
        teacher_bias, teacher_classes, teacher_group = teacher._product()
        weight, share = teacher._module.weight, _own_classes(classes, teacher_classes, settings.group)
        if teacher_group.size == 1:
            weight, teacher_bias = weight[share], None if teacher_bias is None else teacher_bias[share]
        return tp.linear_kl_divergence(
            hidden,
            self._module.weight,
            teacher_hidden.to(weight.dtype),
            weight,
            vocab_size=classes,
            group=settings.group,
            temperature=temperature,
            reduction="sum",
            mask=mask,
            sequence_parallel=settings.sequence_parallel,
            bias=bias,
            logit_scale=self._scale,
            softcap=self._softcap,
            teacher_bias=teacher_bias,
            teacher_logit_scale=teacher._scale,
            teacher_softcap=teacher._softcap,
        )

    def _divergence_of_logits(
        self, hidden: Tensor, teacher: OutputLayer, teacher_hidden: Tensor, mask: Tensor, temperature: float
    ) -> Tensor:
        """Where either head must be called."""
        local, classes, group = self._local_logits(hidden)
        with torch.no_grad():
            padded = F.pad(teacher_hidden, (0, 0, 0, -len(mask) % teacher.shards.size))
            whole = teacher.logits(tp.scatter_tokens(padded, teacher.shards))[: len(mask)]
        transforms = (*checked_transform(self._scale, self._softcap, temperature), 1 / temperature, 0.0)
        theirs = whole[:, _own_classes(classes, whole.shape[1], group)]
        shard = vocab_shard(local.shape[-1], "the logits have", classes, group)
        return LogitsLoss.apply(local, theirs, mask, Divergence(classes, *transforms, "sum", 0), shard)[0]

    def _local_logits(self, hidden: Tensor) -> _Logits:
        if not self._fused:
            return self._called(hidden)
        hidden, bias, classes, settings = self._operands(hidden)
        return _Logits(
            apply_linear("column", hidden, self._module.weight, bias, settings), classes, settings.group
        )

    def _operands(self, hidden: Tensor) -> tuple[Tensor, Tensor | None, int, Settings]:
        """The input, bias, classes and settings of a product with the module's weight."""
        bias, classes, group = self._product()
        if group.size == self._settings.group.size:
            return hidden, bias, classes, self._settings
        return self._all_tokens(hidden), bias, classes, native_settings(group)

    def _product(self) -> tuple[Tensor | None, int, Group]:
        """The bias and the classes of that product, and the ranks that split its weight."""
        module, group = self._module, self._settings.group
        linear = isinstance(module, tp.ColumnParallelLinear)
        classes = module.out_features if linear else module.num_embeddings
        if group.size > 1 and (isinstance(module, nn.Embedding) or module.group.size == 1):
            group = Group()
        bias = self._bias_for(classes, group)
        if linear and module.bias is not None:
            bias = module.bias if bias is None else module.bias + bias
        return bias, classes, group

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


def _unsharded(module: nn.Module, like: Tensor) -> nn.Module:
    """Collective. A copy with whole weights, of a module that FSDP2 sharded again when its model's call ended."""
    whole: Any = copy.copy(module)
    whole._parameters = {
        name: None if x is None else x.detach().to(like.device, like.dtype).full_tensor()
        for name, x in whole._parameters.items()
    }
    return whole


def _own_classes(classes: int, teacher_classes: int, group: Group) -> slice:
    if classes != teacher_classes:
        raise ConfigError(
            f"The student has {classes} classes and the teacher {teacher_classes}. Distillation compares them one "
            "by one, so give both the same vocabulary."
        )
    mine = split_ranges(classes, group.size)[group.rank]
    return slice(mine.start, mine.stop)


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
