"""Generation with a key/value cache, at any layout."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import gather_values
from parallel_core.errors import ConfigError, InputError
from parallel_core.group import Group
from parallel_core.models.decoder import Decoder
from parallel_core.models.output import ModelOutput
from parallel_core.models.sampling import Sampler
from parallel_core.models.staged import unwrap
from parallel_core.models.t5 import T5
from parallel_core.models.tokens import IGNORED, Decoding
from parallel_core.randomness import draw_seed
from parallel_core.transformer.cache import Cache
from parallel_kernels.checks import check_ids


class Generation(NamedTuple):
    """Tokens with their log-probabilities.

    Attributes:
        sequences: `[batch, prompt + new]`.
        log_probs: The same shape: each token's under the model itself, before temperature and truncation.
            It is 0 at a row's first token, at padding and after an end token.
    """

    sequences: Tensor
    log_probs: Tensor


def generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    sample_ids: Tensor | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    decoder_input_ids: Tensor | None = None,
    log_probs: bool = False,
    token_budget: int | None = None,
) -> Any:
    """Continue each row. All tp and pp ranks pass the same arguments, and all get the result.

    As in `transformers`, a decoder returns `[batch, prompt + new]`, and an encoder-decoder its decoder's
    tokens from the start token on. It stops once every row has ended. Dropout is off during the call.

    Args:
        model: A `Decoder` or a `T5`, also under DDP, FSDP2, `torch.compile` or as its `Pipeline`.
        input_ids: `[batch, seq]`.
        attention_mask: `[batch, seq]`, 1 at real tokens. Padding may be on either side.
        max_new_tokens: With 0 and `log_probs=True`, it scores the prompt and allocates no cache.
        do_sample: Sample, in place of taking the likeliest token.
        temperature: Divides the logits.
        top_k: Sample among so many of the likeliest tokens.
        top_p: Then among the fewest likeliest ones whose probabilities add up to this.
        seed: With one seed, sampling gives the same tokens at any layout. By default it is drawn from
            torch's generator.
        sample_ids: int64 `[batch]`; by default the rows' indices. With them a row's draws do not depend on
            which batch or data rank it is in.
        eos_token_id: One end token or several; by default the pretrained model's. `[]` never ends a row.
        pad_token_id: Fills a row after its end; by default the model's, or else the first end token.
        decoder_input_ids: For T5, `[batch, seq]` to continue from; by default the start token.
        log_probs: Return a `Generation`, not only the tokens.
        token_budget: Refuse the request if batch × (all input tokens + `max_new_tokens`) is larger.
    """
    core = unwrap(model)
    if not isinstance(core, Decoder | T5):
        raise ConfigError(f"Only a Decoder or a T5 can generate, but this is a {type(core).__name__}.")
    sampler, special = Sampler(do_sample, temperature, top_k, top_p), core.special_tokens
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ConfigError(f"max_new_tokens must be an integer of at least 0, but is {max_new_tokens!r}.")
    request = _Request(core, input_ids, attention_mask, decoder_input_ids)
    request.check_size(max_new_tokens, token_budget)
    ends = special.get("eos_token_id", []) if eos_token_id is None else eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends)
    pad = special.get("pad_token_id", ends[0] if ends else 0) if pad_token_id is None else pad_token_id
    rows, device = len(request.prompt), request.prompt.device
    samples = torch.arange(rows, device=device) if sample_ids is None else sample_ids.to(device)
    if samples.shape != (rows,) or samples.dtype != torch.int64:
        raise InputError(f"sample_ids must be int64 [{rows}], but is {samples.dtype} {list(samples.shape)}.")
    if seed is None:
        seed = gather_values(draw_seed(core.mesh.tp), core.mesh.pp)[0] if do_sample else 0

    sequences, scores = [request.prompt], []

    def finish(output: ModelOutput, _: Any = None) -> dict[str, Tensor]:
        """Runs on the last stage, so that only the chosen tokens travel."""
        found = {} if output.log_probs is None else {"prompt": output.log_probs}
        if output.logits is not None:
            logits = output.logits.to(torch.promote_types(output.logits.dtype, torch.float32))
            found["tokens"] = sampler.choose(logits, seed, samples, len(sequences) - 1)
            if log_probs:
                found["scores"] = -F.cross_entropy(logits, found["tokens"], reduction="none")
        return found

    with _evaluating(core):
        run, lockstep = _runner(core, finish), _lockstep_groups(core)
        end_ids, running = torch.tensor(ends, dtype=torch.int64, device=device), request.real.new_ones(rows)
        found = run(request.first_call(max_new_tokens, log_probs)) if max_new_tokens or log_probs else {}
        if log_probs:
            scores.append(request.align(found["prompt"]))
        for step in range(max_new_tokens):
            if step:
                found = run(request.next_call(found["tokens"]))
            # A pass made only to keep other ranks company is no part of this rank's result.
            if not lockstep or running.any():
                sequences.append(found["tokens"].masked_fill(~running, pad)[:, None])
                if log_probs:
                    scores.append(found["scores"].masked_fill(~running, 0)[:, None])
            running = running & ~torch.isin(found["tokens"], end_ids)
            if ends and not _any(running, lockstep):
                break
    tokens = torch.cat(sequences, 1)
    return Generation(tokens, torch.cat(scores, 1)) if log_probs else tokens


class _Request:
    """The prompts, and the model's arguments for each pass."""

    def __init__(
        self, model: Decoder | T5, ids: Tensor, mask: Tensor | None, decoder_ids: Tensor | None
    ) -> None:
        self.model, device = model, model._device()
        ids = _checked("input_ids", ids, model.config.vocab_size, device)
        if mask is not None and mask.shape != ids.shape:
            raise InputError(f"attention_mask has shape {list(mask.shape)}, but input_ids {list(ids.shape)}.")
        if mask is not None and not ((mask == 0) | (mask == 1)).all():
            raise InputError("attention_mask holds 1 at real tokens and 0 elsewhere, nothing else.")
        mask = None if mask is None or mask.all() else mask.to(device) != 0
        if mask is not None and not mask.any(1).all():
            raise InputError("A row of attention_mask is all padding. Every prompt needs at least one token.")
        self.source: dict[str, Any] = {}
        if isinstance(model, T5):
            self.source = {"input_ids": ids, "attention_mask": mask}
            start = ids.new_full((len(ids), 1), model.special_tokens.get("decoder_start_token_id", 0))
            given = start if decoder_ids is None else decoder_ids
            ids, mask = _checked("decoder_input_ids", given, model.config.vocab_size, device), None
            if len(ids) != len(start):
                raise InputError(f"input_ids has {len(start)} rows, but decoder_input_ids has {len(ids)}.")
        elif decoder_ids is not None:
            raise InputError("decoder_input_ids is for encoder-decoders. Put the whole prompt in input_ids.")
        self.prompt, self.mask = ids, mask
        self.real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        self.lengths = self.real.sum(1)
        # For each position, the nearest real token before it; -1 where there is none.
        index = torch.arange(ids.shape[1], device=device)
        latest = torch.where(self.real, index, -1).cummax(1).values
        self.last, self.previous = latest[:, -1], F.pad(latest[:, :-1], (1, 0), value=-1)
        self.scored = self.real & (self.previous >= 0)
        self.cache: Cache | None = None

    def check_size(self, new: int, budget: int | None) -> None:
        total = (
            self.prompt.numel()
            + len(self.prompt) * new
            + (self.source["input_ids"].numel() if self.source else 0)
        )
        if budget is not None and total > budget:
            raise InputError(
                f"The request takes {total:,} tokens, but token_budget is {budget:,}. Send fewer rows, or lower "
                "max_new_tokens."
            )
        if isinstance(self.model, Decoder) and len(self.prompt):
            longest, rotary, most = (
                int(self.lengths.max()),
                self.model.config.rotary,
                self.model.config.max_positions,
            )
            if rotary is not None and rotary.scaling == "yarn":
                most = max(most, int(rotary.factor * rotary.original_length))
            if longest + new > most:
                raise InputError(
                    f"A prompt of {longest} tokens and max_new_tokens={new} pass the model's length, {most}. "
                    "Shorten one of them."
                )

    def first_call(self, new: int, score: bool) -> dict[str, Any]:
        if new > 1:
            real = None if self.mask is None else F.pad(self.mask, (0, new - 1), value=True)
            self.cache = Cache(self.prompt.shape[1] + new - 1, real)
        self.fed, self.positions = self.prompt.shape[1], self.lengths[:, None] - 1
        decoding = Decoding(self.cache, self.lengths, self.last if new else None)
        arguments = self._arguments(self.prompt, (self.real.cumsum(1) - 1).clamp(min=0), decoding)
        if self.mask is not None:
            arguments["attention_mask"] = self.mask
        if score:
            # Each real token is the target of the real token before it. The others land in a spare column.
            slots = self.previous.masked_fill(~self.scored, self.prompt.shape[1])
            targets = F.pad(torch.full_like(self.prompt, IGNORED), (0, 1)).scatter(1, slots, self.prompt)
            arguments |= {"targets": targets[:, :-1], "log_probs": True}
        return arguments

    def align(self, log_probs: Tensor) -> Tensor:
        """Move each of the prompt's log-probabilities from the position that predicts a token to that token."""
        return log_probs.gather(1, self.previous.clamp(min=0)).masked_fill(~self.scored, 0)

    def next_call(self, tokens: Tensor) -> dict[str, Any]:
        if self.cache is not None:
            self.cache.length += self.fed
        self.fed, self.positions = 1, self.positions + 1
        decoding = Decoding(self.cache, self.lengths, torch.zeros_like(self.last))
        return self._arguments(tokens[:, None], self.positions, decoding)

    def _arguments(self, ids: Tensor, positions: Tensor, decoding: Decoding) -> dict[str, Any]:
        if self.source:
            return {**self.source, "decoder_input_ids": ids, "_decoding": decoding}
        return {"input_ids": ids, "position_ids": positions, "_decoding": decoding}


def _checked(name: str, ids: Tensor, vocab_size: int, device: torch.device) -> Tensor:
    """Every rank checks, since in a pipeline only the first would otherwise notice."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.shape[1]:
        raise InputError(f"{name} must be a [batch, seq] tensor with at least one token in each row.")
    check_ids(ids, vocab_size, what=name)
    return ids.to(device, torch.int64)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    # Compiled layers would compile again for every length of the cache.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        with torch.no_grad(), eager:
            model.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _runner(
    model: Decoder | T5, finish: Callable[..., dict[str, Tensor]]
) -> Callable[[Any], dict[str, Tensor]]:
    if model.mesh.pp.size == 1:
        return lambda arguments: finish(model(**arguments))
    pipeline = model.pipeline(finish)
    # A new pipeline would send the tied embedding across in every call. Steps and loads keep its copies equal.
    pipeline._ties.equalized = model._equalized
    return lambda arguments: pipeline.evaluate([arguments], broadcast=True)[0]


def _lockstep_groups(model: Decoder | T5) -> list[Group]:
    """Ranks with other prompts that must still make as many passes as this one: they share its weights."""
    mesh = model.mesh
    groups = [mesh.world] if mesh.ep.size * mesh.expert_tp.size > 1 else []
    sharded = next((p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")), None)
    return groups + ([] if sharded is None else [Group(group) for group in sharded.get_all_groups()])


def _any(running: Tensor, groups: list[Group]) -> bool:
    count = running.sum()
    for group in groups:
        count = all_reduce(count, group).wait()
    return bool(count)
