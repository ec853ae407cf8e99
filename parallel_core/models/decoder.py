"""One causal language model that covers every family of decoders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._devices import to_device
from parallel_core.comm.group import Group
from parallel_core.context_parallel.heads import require_heads
from parallel_core.data.objective import IGNORED
from parallel_core.errors import InputError
from parallel_core.models import description
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import DecoderConfig
from parallel_core.models.decoder_layers import make_layer, make_predictor
from parallel_core.models.loss_options import LossOptions
from parallel_core.models.output import ModelOutput, apply_output_layer
from parallel_core.models.output_layer import OutputLayer
from parallel_core.models.replaced import run_in_region
from parallel_core.models.routing_replay import RoutingReplay
from parallel_core.models.small_layers import dropped, learned_positions
from parallel_core.models.split_tokens import SplitTokens
from parallel_core.models.staged import StagedModel
from parallel_core.models.stages import Stage
from parallel_core.models.teacher import Teacher
from parallel_core.models.tokens import Decoding, Tokens
from parallel_core.models.value_head import ValueHead, last_values
from parallel_core.moe import MoEOutput
from parallel_core.transformer import Attention, Block, LatentAttention, split_heads
from parallel_core.transformer.block import chained
from parallel_core.transformer.multi_token import require_shiftable, shift_tokens
from parallel_core.transformer.residual import local_share, norm_and_sum


class _Call(NamedTuple):
    """The checked arguments of a call. The last three say what it computes beside the logits or the loss."""

    tokens: Tokens
    input_ids: Any
    replay: RoutingReplay
    hidden_states: bool
    values: bool
    further_tokens: bool


class Decoder(StagedModel):
    """A causal language model. Make one with `build` or `from_pretrained`.

    Attributes:
        config: Its architecture.
        mesh: Its layout.
        layers: This rank's blocks, keyed by their index in the whole model as a string.
        value_head: With `value_outputs`, on the last stage. Any token-wise module may take its place.
        mtp: With `mtp_layers`, this rank's `transformer.MultiTokenPredictor`s, keyed by depth likewise.
    """

    config: DecoderConfig

    def __init__(self, config: DecoderConfig, options: BuildOptions) -> None:
        options.check(config.layers, unused_axes=() if config.moe else ("ep", "expert_tp"))
        first = ("embedding", *(() if config.rotary else ("positions",)), "dropout")
        predictors = [f"mtp.{depth}" for depth in range(config.mtp_layers)]
        heads = ["embedding" if config.tie_embeddings else "head"] * config.lm_head
        last = ("norm", *heads, *["value_head"] * bool(config.value_outputs), *predictors)
        if predictors and not config.tie_embeddings:
            last += ("embedding",)
        super().__init__(config, options, [first, *((f"layers.{i}",) for i in range(config.layers)), last])
        if options.mesh.cp.size > 1:
            self._check_context_parallel()
        hidden, std = config.hidden, config.init_std
        padding_idx = None if config.train_pad_embedding else config.pad_id
        # A tied model has no second parameter, so no cast, copy or move can untie it. Its last stage holds
        # the embedding too.
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(
                config.vocab_size, hidden, padding_idx=padding_idx, **options.weights(std)
            ),
            positions=lambda: options.table(config.max_positions, hidden, std),
            dropout=lambda: options.dropout(config.embedding_dropout),
            **{f"layers.{i}": lambda i=i: make_layer(config, options, i) for i in range(config.layers)},
            norm=lambda: options.norm(config.norm, hidden, config.norm_eps, config.norm_gain),
            head=lambda: options.head(hidden, config.vocab_size, std),
            value_head=lambda: ValueHead(
                hidden, config.value_outputs, group=options.token_group, std=std, **options.placed
            ),
            **dict.fromkeys(predictors, lambda: make_predictor(config, options)),
        )

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        prefix_lengths: Tensor | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        entropy: bool = False,
        temperature: float = 1.0,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
        teacher: Teacher | None = None,
        hidden_states: bool = False,
        return_values: bool = False,
        expert_ids: Tensor | None = None,
        return_expert_ids: bool = False,
        _decoding: Decoding | None = None,
        _stage: Stage | None = None,
        _call: _Call | None = None,
    ) -> ModelOutput:
        """Give the logits or, with targets, the loss. All tp and cp ranks pass the same whole inputs, of any size.

        Args:
            input_ids: `[batch, seq]`.
            attention_mask: `[batch, seq]`, 1 at real tokens; or a dense mask, as for `Sequences`, of three or
                four dimensions. Causality applies as well.
            inputs_embeds: `[batch, seq, hidden]`, in place of what `embed(input_ids)` gives. Learned positions and
                dropout still apply. With cp > 1 its gradient adds up over the ranks, as those of weights do.
            targets: `[batch, seq]`: the token that each position should predict, or -100. Nothing shifts them.
                With targets the logits take no more memory than twice the output layer's gradient in fp32.
            position_ids: `[batch, seq]`. By default each row, or each packed document, counts from 0. With no
                `attention_mask` and no `cu_seqlens`, a document begins wherever a position is not one more than
                the last, as in `transformers`. Finding that out waits for the device, unless they are on the host.
            cu_seqlens: For packed rows: 0, and where each document ends, counting through the rows in turn.
            prefix_lengths: For each row or document, how many tokens at its start all see each other.
            sample_ids: int64 `[batch]`, or one for each document of `cu_seqlens`; never repeated in a run. They
                fix the dropout masks.
            log_probs: Also return each target's log-probability. Smoothing and the z-loss don't change it.
            entropy: Also return the entropy at each position that has a target.
            temperature: Divides the logits after any cap: in `logits`, the loss, `log_probs` and `entropy` alike.
            z_loss: Adds this weight times each target's squared log-sum-exp to `loss_sum`, as in PaLM.
            label_smoothing: As in `F.cross_entropy`, for `loss_sum`.
            teacher: Distil from it, at the positions that have a target.
            hidden_states: Return the final norm's output, in place of the logits or beside the loss.
            return_values: Return `values` and `scores`, likewise. A model with no `lm_head` always does.
            expert_ids: `[batch, seq, layers with experts, top_k]`: the experts to force, as for `moe.Router`.
            return_expert_ids: Also return each token's experts, in that shape.
        """
        stage = _stage or self._whole()
        call = _call or self._checked(
            self._prepare(
                input_ids=input_ids,
                attention_mask=attention_mask,
                inputs_embeds=inputs_embeds,
                targets=targets,
                position_ids=position_ids,
                cu_seqlens=cu_seqlens,
                prefix_lengths=prefix_lengths,
                sample_ids=sample_ids,
                loss=LossOptions(log_probs, entropy, temperature, z_loss, label_smoothing, teacher),
                _decoding=_decoding,
            ),
            input_ids,
            generating=_decoding is not None,
            hidden_states=hidden_states,
            return_values=return_values,
            expert_ids=expert_ids,
            return_expert_ids=return_expert_ids,
        )
        if self._region.has_undeclared(self):
            return run_in_region(self, stage, partial(Decoder.forward, self, _stage=stage, _call=call))

        fields = dict(stage.inputs)
        chosen: dict[int, Tensor | None] = dict.fromkeys(stage.layers)
        hidden = self._embed(call.tokens) if stage.first else fields.pop("hidden")
        layers = [self.layers[str(index)] for index in stage.layers]
        for index, layer in zip(stage.layers, chained(layers, to_norm=stage.last), strict=True):
            hidden = layer(hidden, call.tokens.sequences, **call.replay.arguments(index))
            if isinstance(hidden, MoEOutput):
                fields, chosen[index] = _with_layer(fields, hidden), hidden.expert_ids
                hidden = hidden.output
        fields.update(call.replay.recorded(stage.inputs.get("expert_ids"), chosen, whole=stage.last))
        if not stage.last:
            return {"hidden": hidden, **fields}  # type: ignore[return-value]
        hidden, _ = norm_and_sum(self.norm, hidden)
        return self._heads(hidden, call, fields)

    def _checked(
        self,
        tokens: Tokens,
        input_ids: Tensor | None,
        *,
        generating: bool,
        hidden_states: bool,
        return_values: bool,
        expert_ids: Tensor | None,
        return_expert_ids: bool,
    ) -> _Call:
        """Every stage makes these checks, so that none is left waiting."""
        config, has_targets = self.config, tokens.targets is not None
        if not config.lm_head and (has_targets or generating):
            raise InputError("The model has lm_head=False, so it takes no targets and can't generate.")
        if return_values and not config.value_outputs:
            raise InputError("return_values=True needs a value head. Make the model with value_outputs=1.")
        if tokens.loss.teacher is not None:
            tokens.loss.teacher._check_fits(self, tokens.shape)
        further_tokens = config.mtp_layers > 0 and has_targets and not generating
        if further_tokens:
            require_shiftable(tokens.unsplit)
            if input_ids is None:
                raise InputError(
                    "Multi-token prediction looks tokens up. Pass input_ids beside inputs_embeds."
                )
        shards, values = self._options.token_group or Group(), return_values or not config.lm_head
        replay = RoutingReplay(config, tokens, shards, expert_ids, return_expert_ids)
        return _Call(tokens, input_ids, replay, hidden_states, values, further_tokens)

    def _heads(self, hidden: Tensor, call: _Call, fields: dict[str, Tensor]) -> ModelOutput:
        """The output, from the final norm's and from the `fields` that the layers gave."""
        tokens, shards = call.tokens, self._options.token_group or Group()
        if call.hidden_states:
            fields["hidden_states"] = tokens.unflatten(tp.gather_tokens(hidden, shards))
        if call.values:
            fields["values"] = tokens.unflatten(tp.gather_tokens(self.value_head(hidden), shards))
            if tokens.unsplit.mask is None:  # A dense mask does not say which tokens are real.
                fields["scores"] = last_values(fields["values"], tokens, call.input_ids, self.config.pad_id)
        if tokens.targets is None and (call.hidden_states or call.values):
            return ModelOutput(**fields)
        head = self._output_layer(hidden.shape[-1])
        output = _torch.replaced(apply_output_layer(head, hidden, tokens), **fields)
        if call.further_tokens:
            return self._with_further_tokens(output, hidden, call.input_ids, tokens, head)
        return output

    def _handoff_changes(self, stored: Any) -> dict[str, tuple[Any, Any]]:
        """A load may extend the context, but a copy for rollouts must compute what its source does."""
        return description.config_changes(self, stored, tunable=False)

    def _with_further_tokens(
        self, output: ModelOutput, hidden: Tensor, ids: Tensor, tokens: Tokens, head: OutputLayer
    ) -> ModelOutput:
        """The output with the losses of multi-token prediction."""
        aux_loss: Any = output.aux_loss_sum
        targets: Any = tokens.targets
        ids, targets, losses = to_device(ids, hidden.device).flatten(), targets.flatten(), []
        for predictor in self.mtp.values():
            ids, targets = shift_tokens(ids, targets, tokens.unsplit)
            out = predictor(hidden, self._look_up(tokens.flatten(ids, 0)), tokens.sequences)
            hidden, aux_loss = (
                (out.output, aux_loss + out.aux_loss_sum) if isinstance(out, MoEOutput) else (out, aux_loss)
            )
            losses.append(head.loss(hidden, tokens.flatten(targets, IGNORED), **tokens.loss.terms()))
        sums = torch.stack(losses)
        return _torch.replaced(
            output, aux_loss_sum=aux_loss + self.config.mtp_loss * sums.mean(), mtp_loss_sums=sums
        )

    def _prepare(self, **arguments: Any) -> Tokens:
        arguments.update(hidden=self.config.hidden, device=self._weights_device())
        if self.mesh.cp.size > 1:
            return SplitTokens(self.config, self._options, **arguments)
        return Tokens(**arguments, shards=self._options.shards)

    def _look_up(self, ids: Tensor) -> Tensor:
        hidden, scale = super()._look_up(ids), self.config.embedding_scale
        return hidden if scale == 1 else hidden * _rounded(scale, hidden.dtype)

    def _embed(self, tokens: Tokens) -> Tensor:
        hidden = self._input_embeddings(tokens)
        if self.positions is not None:
            positions = learned_positions(tokens, self.config.max_positions)
            hidden = hidden + self.positions(local_share(positions, self.dropout))
        return dropped(hidden, self.dropout, tokens)

    def _check_context_parallel(self) -> None:
        """Refuse at construction, and on every stage, what the first call would."""
        for layer in self._plain_layers():
            layer._check_call(True, None)
            if (
                isinstance(mixer := layer.attention, Attention | LatentAttention)
                and self._options.context_parallel == "all_to_all"
            ):
                shares = split_heads(mixer.heads, mixer.kv_heads, self.mesh.tp.size)[0]
                require_heads(min(map(len, shares)), self.mesh.cp.size)

    def _make_layer(self, options: BuildOptions, index: int) -> Block:
        return make_layer(self.config, options, index)

    def _forward_flops(self, layers: Sequence[Block], length: float, decoder_length: float) -> float:
        return sum(layer.flops(length) for layer in layers) + self._output_flops(layers[-1], length)

    def _output_flops(self, last: Block, length: float) -> float:
        """The heads', and for each depth of multi-token prediction a projection's, a block's and the head's again."""
        hidden, depths = self.config.hidden, self.config.mtp_layers
        head = 2 * length * hidden * self.config.vocab_size
        heads = head * self.config.lm_head + 2 * length * hidden * self.config.value_outputs
        return heads + depths * (4 * length * hidden**2 + last.flops(length) + head)

    def _costs(self, layers: Sequence[Block]) -> list[float]:
        # A causal token sees half of its sequence. A lookup multiplies nothing, but its backward moves memory.
        seen, head = min(self.config.max_positions, 2048) / 2, 2 * self.config.hidden * self.config.vocab_size
        return [
            head / 10,
            *(layer.flops(seen) / seen for layer in layers),
            self._output_flops(layers[-1], seen) / seen,
        ]


def _rounded(value: float, dtype: torch.dtype) -> float:
    """The nearest number of that type. Gemma was trained with its factor so: 55.5 for 55.43, in bf16."""
    step = 2.0 ** math.floor(math.log2(value)) * torch.finfo(dtype).eps
    return round(value / step) * step


def _with_layer(fields: dict[str, Tensor], layer: MoEOutput) -> dict[str, Tensor]:
    """The experts' fields of `ModelOutput`, with one more layer. They travel down a pipeline as tensors."""
    loss, loads, lost = layer.aux_loss_sum, layer.tokens_per_expert[None], layer.dropped
    if fields:
        loss, lost = fields["aux_loss_sum"] + loss, fields["dropped"] + lost
        loads = torch.cat([fields["tokens_per_expert"], loads])
    return {"aux_loss_sum": loss, "tokens_per_expert": loads, "dropped": lost}
