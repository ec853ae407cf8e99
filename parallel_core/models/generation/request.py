"""The prompts of one call of `generate`: their checks, and the model's arguments for each pass."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import HOST, host_list, to_device
from parallel_core.attention.cache import Cache
from parallel_core.data.objective import IGNORED
from parallel_core.errors import InputError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.decoder import Decoder
from parallel_core.models.t5 import T5
from parallel_core.models.tokens import Decoding
from parallel_core.transformer import Rotary
from parallel_kernels.checks import check_ids


class Request:
    """Holds the cache, and each row's tokens and position."""

    def __init__(
        self,
        model: Decoder | T5,
        ids: Tensor,
        mask: Tensor | None,
        decoder_ids: Tensor | None,
        prefixes: Tensor | None,
        start_token: int | None = None,
        padding_id: int | None = None,
    ) -> None:
        self.model, device = model, model._weights_device()
        ids = _checked("input_ids", ids, model.config.vocab_size, device)
        if mask is None and padding_id is not None and isinstance(model, Decoder):
            mask = (ids != padding_id) | (ids == padding_id).all(1, keepdim=True)
        # Attention reads lengths from the mask on the host.
        mask = None if mask is None else torch.as_tensor(mask).to(HOST)
        if mask is not None and mask.shape != ids.shape:
            raise InputError(f"attention_mask has shape {list(mask.shape)}, but input_ids {list(ids.shape)}.")
        if mask is not None and not ((mask == 0) | (mask == 1)).all():
            raise InputError("attention_mask holds 1 at real tokens and 0 elsewhere, nothing else.")
        mask = None if mask is None or mask.all() else mask != 0
        if mask is not None and not mask.any(1).all():
            raise InputError("A row of attention_mask is all padding. Every prompt needs at least one token.")
        self.source: dict[str, Any] = {}
        if isinstance(model, T5):
            # A bias in cross attention counts from the first column, so padding goes last.
            if mask is not None:
                order = (
                    torch.arange(ids.shape[1], device=HOST) + mask.int().argmax(1, keepdim=True)
                ) % ids.shape[1]
                ids, mask = ids.gather(1, to_device(order, device)), mask.gather(1, order)
            self.source = {"input_ids": ids, "attention_mask": mask}
            if start_token is None:
                start_token = model.special_tokens.get("decoder_start_token_id", 0)
            elif not isinstance(start_token, Integral) or not 0 <= start_token < model.config.vocab_size:
                raise InputError(
                    f"decoder_start_token_id must be one id from 0 to {model.config.vocab_size - 1}, but is "
                    f"{start_token!r}. To start each row its own way, pass decoder_input_ids."
                )
            elif decoder_ids is not None:
                raise InputError(
                    "decoder_input_ids includes the start token. Leave out decoder_start_token_id."
                )
            start = ids.new_full((len(ids), 1), start_token)
            given = start if decoder_ids is None else decoder_ids
            ids, mask = _checked("decoder_input_ids", given, model.config.vocab_size, device), None
            if len(ids) != len(start):
                raise InputError(f"input_ids has {len(start)} rows, but decoder_input_ids has {len(ids)}.")
        elif decoder_ids is not None or start_token is not None:
            name = "decoder_start_token_id" if decoder_ids is None else "decoder_input_ids"
            raise InputError(f"{name} is for encoder-decoders. Put the whole prompt in input_ids.")
        self.prompt = ids
        self.cache: Cache | None = None
        # The model gets each row's padding first, so that its keys are one range and a window counts real tokens.
        real = torch.ones(ids.shape, dtype=torch.bool, device=HOST) if mask is None else mask
        real, order = real.sort(dim=1, stable=True)
        self.mask, self.order = None if mask is None else real, to_device(order, device)
        self.real, self.host_lengths = to_device(real, device), real.sum(1)
        self.lengths = self.real.sum(1)
        self._columns_so_far = [ids.gather(1, self.order)]
        self.last = torch.full_like(self.lengths, ids.shape[1] - 1)
        self.prefix_columns = None if prefixes is None else self._columns(torch.as_tensor(prefixes).to(HOST))
        # When a row outgrows LongRoPE's short factors, all that the layers made of its earlier tokens changes.
        rotaries = _rotaries(model.config) if isinstance(model, Decoder) else []
        limits = {rotary.original_length for rotary in rotaries if rotary.scaling == "longrope"}
        self._switches = {
            ids.shape[1] - n + limit + 1 for limit in limits for n in host_list(self.host_lengths)
        }

    def _columns(self, prefixes: Tensor) -> Tensor:
        """How many columns, padding included, hold each row's prefix."""
        if self.source:
            raise InputError("prefix_lengths is for decoders. T5's encoder sees all of its input.")
        lengths = self.host_lengths
        if prefixes.shape != lengths.shape or ((prefixes < 0) | (prefixes > lengths)).any():
            raise InputError(
                f"prefix_lengths needs one number for each of the {len(lengths)} rows, from 0 to the length "
                f"of its prompt, but is {prefixes}."
            )
        return self.prompt.shape[1] - lengths + prefixes.long()

    def inputs(self) -> dict[str, Tensor | None]:
        """All that the tokens depend on, by the names of `generate`'s arguments."""
        if self.source:
            return {**self.source, "decoder_input_ids": self.prompt}
        mask = torch.zeros_like(self.real).scatter_(1, self.order, self.real)
        return {"input_ids": self.prompt, "attention_mask": mask, "prefix_lengths": self.prefix_columns}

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
            rotary, most = self.model.config.rotary, _longest_sequence(self.model.config)
            longest = int(self.host_lengths.max())
            if longest + new > most:
                stretch = "" if rotary is None else ", or make the model with a larger max_positions"
                raise InputError(
                    f"A prompt of {longest} tokens and max_new_tokens={new} pass the model's length, {most}. "
                    f"Shorten one of them{stretch}."
                )

    def first_call(self, new: int, score: bool, *, cached: bool = True) -> dict[str, Any]:
        """The pass over the prompts, which also starts the request afresh."""
        self.cache, self._columns_so_far = None, self._columns_so_far[:1]
        if new > 1 and cached:
            self.cache = self._empty_cache(self.prompt.shape[1] + new - 1, self.prompt.shape[1])
        self.positions = self.lengths[:, None] - 1
        (ids,) = self._columns_so_far
        arguments = self._from_the_start(Decoding(self.cache, self.lengths, self.last if new else None))
        if score:
            targets = F.pad(ids[:, 1:].masked_fill(~self.real[:, :-1], IGNORED), (0, 1), value=IGNORED)
            arguments |= {"targets": targets, "log_probs": True}
        return arguments

    def _empty_cache(self, capacity: int, columns: int) -> Cache:
        real = None if self.mask is None else F.pad(self.mask, (0, capacity - self.mask.shape[1]), value=True)
        return Cache(len(self.prompt), capacity, real, columns, self.prompt.device)

    def align(self, log_probs: Tensor) -> Tensor:
        """Move each of the prompt's log-probabilities from the position that predicts a token to that token."""
        return torch.empty_like(log_probs).scatter_(1, self.order, F.pad(log_probs[:, :-1], (1, 0)))

    def next_call(self, tokens: Tensor) -> dict[str, Any]:
        self._columns_so_far.append(tokens[:, None])
        if self.cache is None:
            return self.whole_call(len(tokens))
        self.positions = self.positions + 1
        if (columns := self.cache.length + self.cache.new + 1) in self._switches:
            self.cache = self._empty_cache(self.cache.capacity, columns)
            return self.whole_call(len(tokens))
        self.cache._advance(1)
        decoding = Decoding(self.cache, self.lengths, torch.zeros_like(self.last))
        if self.source:
            return {**self.source, "decoder_input_ids": tokens[:, None], "_decoding": decoding}
        return {"input_ids": tokens[:, None], "position_ids": self.positions, "_decoding": decoding}

    def whole_call(self, rows: int) -> dict[str, Any]:
        """A pass over all the tokens so far, for the first `rows` rows. It fills the cache, if there is one."""
        last = self.last[:rows] + (self.so_far()[0].shape[1] - self.prompt.shape[1])
        return self._from_the_start(Decoding(self.cache, self.lengths[:rows], last))

    def so_far(self) -> tuple[Tensor, Tensor]:
        """The tokens that the model has been given, with the padding first; and which of them are real."""
        prompt, *new = self._columns_so_far
        if not new:
            return prompt, self.real
        self._columns_so_far = [prompt, later := torch.cat(new, 1)]
        return torch.cat([prompt, later], 1), F.pad(self.real, (0, later.shape[1]), value=True)

    def _from_the_start(self, decoding: Decoding) -> dict[str, Any]:
        ids, real = self.so_far()
        if self.source:
            tensors = {**self.source, "decoder_input_ids": ids}
        else:
            tensors = {"input_ids": ids, "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
            tensors["prefix_lengths"] = self.prefix_columns
        if self.mask is not None:
            tensors["attention_mask"] = F.pad(self.mask, (0, ids.shape[1] - self.mask.shape[1]), value=True)
        rows = len(decoding.prompt_lengths)
        return {name: x[:rows] for name, x in tensors.items() if x is not None} | {"_decoding": decoding}


def _longest_sequence(config: DecoderConfig) -> float:
    """`max_positions`, or what the rotary positions of some layer are stretched to."""
    most: float = config.max_positions
    if config.rotary is None:
        return most
    for rotary in _rotaries(config):
        stretched = int(rotary.factor * (rotary.original_length or config.max_positions))
        most = max(most, math.inf if rotary.dynamic_ntk else stretched)
    return most


def _rotaries(config: DecoderConfig) -> list[Rotary]:
    given = [spec.mixer_options.get("rotary", config.rotary) for spec in config.layer_specs] or [
        config.rotary
    ]
    made = [Rotary(**rotary) if isinstance(rotary, dict) else rotary for rotary in given]
    return [rotary for rotary in made if isinstance(rotary, Rotary)]


def _checked(name: str, ids: Tensor, vocab_size: int, device: torch.device) -> Tensor:
    """Every rank checks, since in a pipeline only the first would otherwise notice."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.shape[1]:
        raise InputError(f"{name} must be a [batch, seq] tensor with at least one token in each row.")
    check_ids(ids, vocab_size, what=name)
    return to_device(ids, device).long()
