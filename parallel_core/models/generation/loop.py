"""Generation with a key/value cache, at any layout."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._devices import HOST
from parallel_core._weights.dtensors import fsdp_groups
from parallel_core._weights.randomness import draw_seed
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing, gather_values
from parallel_core.errors import ConfigError, InputError, require_bool
from parallel_core.models.decoder import Decoder
from parallel_core.models.generation.penalties import Penalties
from parallel_core.models.generation.replay import ReplayedDecoder, can_replay
from parallel_core.models.generation.request import Request
from parallel_core.models.generation.sampling import sample
from parallel_core.models.generation.settings import read_settings, token_ids
from parallel_core.models.output import ModelOutput
from parallel_core.models.staged import unwrap
from parallel_core.models.t5 import T5
from parallel_kernels.rows import wide_dtype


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
    temperature: float | EllipsisType | None = ...,
    top_k: int | EllipsisType | None = ...,
    top_p: float | EllipsisType | None = ...,
    seed: int | None = None,
    sample_ids: Tensor | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    decoder_start_token_id: int | None = None,
    decoder_input_ids: Tensor | None = None,
    prefix_lengths: Tensor | None = None,
    log_probs: bool = False,
    token_budget: int | None = None,
    use_generation_config: bool = True,
    use_cache: bool | None = None,
    **settings: Any,
) -> Any:
    """Continue each row. All tp and pp ranks pass the same arguments, and all get the result.

    As in `transformers`, a decoder returns `[batch, prompt + new]`, and an encoder-decoder its decoder's
    tokens from the start token on. It stops once every row has ended. Dropout is off during the call.
    Data ranks that share weights, under FSDP2 or expert parallelism, call it together with their own prompts.

    Args:
        model: A `Decoder` or a `T5`, also under DDP, FSDP2, `torch.compile` or as its `Pipeline`.
        input_ids: `[batch, seq]`.
        attention_mask: `[batch, seq]`, 1 at real tokens. Padding may be on either side. By default, as in
            `transformers`, a decoder's pad token is padding, unless it is also an end or start token.
        max_new_tokens: With 0 and `log_probs=True`, it scores the prompt and allocates no cache.
        do_sample: Sample, in place of taking the likeliest token.
        temperature: Divides the logits. This and each other setting is by default that of the pretrained
            model's `generation_config.json`, if it has one, and `None` turns it off.
        top_k: Sample among so many of the likeliest tokens.
        top_p: Then among the fewest likeliest ones whose probabilities add up to this.
        seed: With one seed, sampling gives the same tokens at any layout. By default it is drawn from
            torch's generator.
        sample_ids: int64 `[batch]`. With them a row's draws do not depend on which batch or data rank it is in.
            By default the rows are numbered through the data ranks in turn, as by `prompts[dp.rank :: dp.size]`.
        eos_token_id: One end token or several; by default the pretrained model's. `[]` never ends a row.
        pad_token_id: Fills a row after its end; by default the model's, or else the first end token, if
            the vocabulary has it.
        decoder_start_token_id: The first token of T5's decoder; by default the model's, or else 0.
        decoder_input_ids: For T5, `[batch, seq]` to continue from, the start token included. By default only that.
        prefix_lengths: For a decoder that was trained on prefixes, `[batch]`: so many real tokens at the start of
            each prompt all see each other.
        log_probs: Return a `Generation`, not only the tokens.
        token_budget: Refuse the request if batch × (all input tokens + `max_new_tokens`) is larger.
        use_generation_config: With `False`, only the call's own settings apply, so that samples come from the
            distribution that `log_probs` describes. The end, pad and start tokens stay.
        use_cache: By default, if the model has modules or hooks of yours, one more pass checks that the cache gave
            what a whole pass does; if not, the tokens are made again by whole passes. `True` skips that check,
            and `False` takes whole passes from the start.
        **settings: As in `transformers`: `min_p`, `repetition_penalty`, `no_repeat_ngram_size`, `min_length`,
            `min_new_tokens`, `bad_words_ids`, `suppress_tokens`, `begin_suppress_tokens`, `forced_bos_token_id`
            and `forced_eos_token_id`.
    """
    core = unwrap(model)
    if not isinstance(core, Decoder | T5):
        raise ConfigError(f"Only a Decoder or a T5 can generate, but this is a {type(core).__name__}.")
    mesh, lockstep = core.mesh, _lockstep_groups(core)
    named = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    settings |= {name: value for name, value in named.items() if value is not ...}
    with (
        # A rank that planned fewer passes would leave the others waiting for its share of the weights.
        agreeing(*lockstep, who="Data ranks that share weights", error=InputError) as plan,
        agreeing(mesh.tp, mesh.pp, who="The tp and pp ranks of a call of generate", error=InputError) as call,
    ):
        if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 0:
            raise ConfigError(f"max_new_tokens must be an integer of at least 0, but is {max_new_tokens!r}.")
        require_bool(do_sample=do_sample, log_probs=log_probs, use_generation_config=use_generation_config)
        require_bool(use_cache=use_cache or False)
        stored = core._source_files.get("generation_config.json", {})
        chosen = read_settings(
            stored if use_generation_config and max_new_tokens else {}, settings, do_sample
        )
        ends, pad, marks_padding = _ends_and_pad(core, eos_token_id, pad_token_id)
        request = Request(
            core,
            input_ids,
            attention_mask,
            decoder_input_ids,
            prefix_lengths,
            decoder_start_token_id,
            padding_id=pad if marks_padding else None,
        )
        request.check_size(max_new_tokens, token_budget)
        penalties = Penalties(chosen, request, ends, max_new_tokens)
        samples = _sample_ids(model, request, sample_ids)
        plan |= {"max_new_tokens": max_new_tokens, "log_probs": bool(log_probs), "use_cache": use_cache}
        plan["whether there are end tokens"] = bool(ends)
        if mesh.tp.size * mesh.pp.size > 1:
            call |= (
                plan
                | asdict(chosen)
                | {"eos_token_id": ends, "pad_token_id": pad, "do_sample": bool(do_sample)}
            )
            call |= {name: _digest(x) for name, x in request.inputs().items()}
            if do_sample:
                call |= {"seed": str(seed), "sample_ids": _digest(samples)}
    if seed is None:
        seed = gather_values(draw_seed(mesh.tp), mesh.pp)[0] if do_sample else 0

    def choose(logits: Tensor, step: int) -> Tensor:
        scores = penalties.apply(logits, step)
        return sample(scores, chosen, seed, samples, step) if do_sample else scores.argmax(-1)

    with _evaluating(core):
        loop = _Loop(request, choose, max_new_tokens, log_probs, ends, pad, lockstep)
        result = loop.decode(cached=use_cache is not False)
        if use_cache is None and loop.cache_misled():
            warnings.warn(
                "A module or hook of this model gives other logits from the cache than in a whole pass, so each "
                "token now takes a whole pass. To be fast, it has to keep what it needs of earlier tokens in "
                "sequences.cache. If the cause is only rounding, as it may be in FP8, pass use_cache=True.",
                stacklevel=2,
            )
            result = loop.decode(cached=False)
    return result


@dataclass
class _Loop:
    """The passes of one call. `choose` gives a step's tokens from its logits."""

    request: Request
    choose: Callable[[Tensor, int], Tensor]
    new_tokens: int
    log_probs: bool
    ends: tuple[int, ...]
    pad: int
    lockstep: list[Group]
    step: int = 0
    logits: Tensor | None = None  # The latest, on the last stage.

    def decode(self, *, cached: bool) -> Any:
        request, self.step = self.request, 0
        run = _runner(request.model, self._finish, self.new_tokens if cached else 0)
        sequences, scores, running = [request.prompt], [], request.real.new_ones(len(request.prompt))
        end_ids = torch.tensor(self.ends, dtype=torch.int64, device=running.device)
        if self.new_tokens or self.log_probs:
            found = run(request.first_call(self.new_tokens, self.log_probs, cached=cached))
        if self.log_probs:
            scores.append(request.align(found["prompt"]))
        for step in range(self.new_tokens):
            if step:
                self.step = step
                found = run(request.next_call(found["tokens"]))
            # A pass made only to keep other ranks company is no part of this rank's result.
            if not self.lockstep or running.any():
                sequences.append(found["tokens"].masked_fill(~running, self.pad)[:, None])
                if self.log_probs:
                    scores.append(found["scores"].masked_fill(~running, 0)[:, None])
            running = running & ~torch.isin(found["tokens"], end_ids)
            if self.ends and not _any(running, self.lockstep):
                break
        tokens = torch.cat(sequences, 1)
        return Generation(tokens, torch.cat(scores, 1)) if self.log_probs else tokens

    def _finish(self, output: ModelOutput, _: Any = None) -> dict[str, Tensor]:
        """Runs on the last stage, so that only the chosen tokens travel."""
        found = {} if output.log_probs is None else {"prompt": output.log_probs}
        if output.logits is not None:
            self.logits = output.logits.to(wide_dtype(output.logits))
            found["tokens"] = self.choose(self.logits, self.step)
            if self.log_probs:
                found["scores"] = -F.cross_entropy(self.logits, found["tokens"], reduction="none")
        return found

    def cache_misled(self) -> bool:
        """Collective. Whether the last step's logits are not those of a whole pass.

        A user's module may mix tokens, or count positions, without the cache. Only running it can tell.
        """
        request, model = self.request, self.request.model
        groups = [model.mesh.tp, model.mesh.pp, *self.lockstep]
        foreign = torch.tensor(not all(map(_torch.runs_only_ours, model.modules())), device=HOST)
        if not self.step or not _any(foreign, groups):
            return False

        def compare(output: Any, _: Any = None) -> dict[str, Tensor]:
            whole, cached = output.logits.double(), self.logits[:rows]  # type: ignore[index]
            usable = whole.isfinite()  # A head may rule tokens out.
            error, size = (x.where(usable, 0).norm() for x in (cached - whole, whole))
            return {"differs": ~(error <= size * _rounding(model, output.logits))}

        # So many rows hold no more tokens than the prompts did.
        rows = max(request.prompt.numel() // (request.prompt.shape[1] + self.step), 1)
        request.cache = None
        return _any(_runner(model, compare, 0)(request.whole_call(rows))["differs"], groups)


def _rounding(model: nn.Module, logits: Tensor) -> float:
    """The share by which rounding alone may part two passes: 5% in bf16, and 7e-5 in fp32."""
    dtypes = {compute_dtype(logits), *(p.dtype for p in model.parameters() if p.is_floating_point())}
    if torch.float32 in dtypes and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # It has TF32's digits.
    return max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.6


def _ends_and_pad(
    model: Decoder | T5, eos: int | Sequence[int] | None, pad: int | None
) -> tuple[tuple[int, ...], int, bool]:
    """The end tokens, the token that fills a row, and whether in a prompt that one can only be padding."""
    own_ends, own_pads = (
        token_ids(name, model.special_tokens.get(name, ())) for name in ("eos_token_id", "pad_token_id")
    )
    starts = [file.get("bos_token_id") for file in model._source_files.values()]
    ends = own_ends if eos is None else token_ids("eos_token_id", eos)
    named = pad is not None or any(0 <= x < model.config.vocab_size for x in own_pads)
    pad = (
        next(x for x in (*own_pads, *ends, 0) if 0 <= x < model.config.vocab_size)
        if pad is None
        else int(pad)
    )
    return ends, pad, named and pad not in (*ends, *own_ends, *starts)


def _sample_ids(wrapped: nn.Module, request: Request, given: Tensor | None) -> Tensor:
    """By default rows are numbered in turn, which keeps ranks apart with no word of how many rows each has."""
    rows, device, mesh = len(request.prompt), request.prompt.device, request.model.mesh
    if given is not None:
        if given.shape != (rows,) or given.dtype != torch.int64:
            raise InputError(f"sample_ids must be int64 [{rows}], but is {given.dtype} {list(given.shape)}.")
        return given.to(device)
    ids, groups = torch.arange(rows, device=device), [mesh.dp]
    if mesh.world.size == 1:  # Only its wrapper knows the data ranks of a model that has no mesh.
        ddp = isinstance(wrapped, nn.parallel.DistributedDataParallel)
        groups = [Group.of(wrapped.process_group)] if ddp else fsdp_groups(request.model)  # type: ignore[arg-type]
    for group in groups:
        ids = ids * group.size + group.rank
    return ids


def _digest(x: Tensor | None) -> str:
    if x is None or x.is_meta:
        return "none"
    values = _torch.uncounted_numpy(x.to(HOST)).tobytes()
    return f"shape {list(x.shape)} with the hash {hashlib.sha256(values).hexdigest()[:12]}"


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


def _any(flags: Tensor, groups: list[Group]) -> bool:
    count = flags.sum()
    for group in groups:
        count = all_reduce(count, group).wait()
    return bool(count)
