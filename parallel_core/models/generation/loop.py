"""Generation with a key/value cache, at any layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._weights.dtensors import fsdp_groups
from parallel_core._weights.randomness import draw_seed
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing, gather_values
from parallel_core.errors import ConfigError, InputError
from parallel_core.models.decoder import Decoder
from parallel_core.models.generation.replay import ReplayedDecoder, can_replay
from parallel_core.models.generation.request import Request
from parallel_core.models.generation.sampling import Sampler
from parallel_core.models.output import ModelOutput
from parallel_core.models.staged import unwrap
from parallel_core.models.t5 import T5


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
    prefix_lengths: Tensor | None = None,
    log_probs: bool = False,
    token_budget: int | None = None,
) -> Any:
    """Continue each row. All tp and pp ranks pass the same arguments, and all get the result.

    As in `transformers`, a decoder returns `[batch, prompt + new]`, and an encoder-decoder its decoder's
    tokens from the start token on. It stops once every row has ended. Dropout is off during the call.
    Data ranks that share weights, under FSDP2 or expert parallelism, call it together with their own prompts.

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
        decoder_input_ids: For T5, `[batch, seq]` to continue from, the start token included. By default only that.
        prefix_lengths: For a decoder that was trained on prefixes, `[batch]`: so many real tokens at the start of
            each prompt all see each other.
        log_probs: Return a `Generation`, not only the tokens.
        token_budget: Refuse the request if batch × (all input tokens + `max_new_tokens`) is larger.
    """
    core = unwrap(model)
    if not isinstance(core, Decoder | T5):
        raise ConfigError(f"Only a Decoder or a T5 can generate, but this is a {type(core).__name__}.")
    sampler, special = Sampler(do_sample, temperature, top_k, top_p), core.special_tokens
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ConfigError(f"max_new_tokens must be an integer of at least 0, but is {max_new_tokens!r}.")
    request = Request(core, input_ids, attention_mask, decoder_input_ids, prefix_lengths)
    request.check_size(max_new_tokens, token_budget)
    ends = special.get("eos_token_id", []) if eos_token_id is None else eos_token_id
    ends = _token_list("eos_token_id", ends)
    pad = special.get("pad_token_id", ends[0] if ends else 0) if pad_token_id is None else pad_token_id
    lockstep = _lockstep_groups(core)
    # A rank that planned fewer passes would leave the others waiting for its share of the weights.
    with agreeing(*lockstep, who="Data ranks that share weights", error=InputError) as facts:
        facts |= {"max_new_tokens": max_new_tokens, "log_probs": bool(log_probs)}
        facts["whether there are end tokens"] = bool(ends)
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
        run = _runner(core, finish, max_new_tokens)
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


def _token_list(name: str, given: Any) -> list[int]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, list | tuple | set | range) else [values]
    if not all(isinstance(value, Integral) for value in values):
        raise InputError(f"{name} must be a token's id or a list of ids, but is {given!r}.")
    return [int(value) for value in values]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    # Compiled layers would compile again for every length of the cache.
    eager = torch.compiler.set_stance("force_eager") if _torch.compiler_loaded() else nullcontext()
    try:
        with torch.no_grad(), eager:
            model.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _runner(
    model: Decoder | T5, finish: Callable[..., dict[str, Tensor]], tokens: int
) -> Callable[[Any], dict[str, Tensor]]:
    if model.mesh.pp.size == 1:
        call = ReplayedDecoder(model) if isinstance(model, Decoder) and can_replay(model, tokens) else model
        return lambda arguments: finish(call(**arguments))
    pipeline = model.pipeline(finish)
    # A new pipeline would send the tied embedding across in every call. Steps and loads keep its copies equal.
    pipeline._ties.equalized = model._equalized
    return lambda arguments: pipeline.evaluate([arguments], broadcast=True)[0]


def _lockstep_groups(model: Decoder | T5) -> list[Group]:
    """Ranks with other prompts that must still make as many passes as this one: they share its weights."""
    mesh = model.mesh
    groups = [mesh.world] if mesh.ep.size * mesh.expert_tp.size > 1 else []
    return groups + fsdp_groups(model)


def _any(running: Tensor, groups: list[Group]) -> bool:
    count = running.sum()
    for group in groups:
        count = all_reduce(count, group).wait()
    return bool(count)
