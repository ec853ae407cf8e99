"""Changes to the logits that follow from a row's tokens so far, in `transformers`' order. None waits for the device."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import HOST, to_device
from parallel_core.errors import ConfigError
from parallel_core.models.generation.request import Request
from parallel_core.models.generation.settings import Settings

_ANY = -1  # Stands before a bad word that is shorter than the longest.


class Penalties:
    """Padding counts for nothing, so a row is treated as it would be alone."""

    def __init__(self, settings: Settings, request: Request, ends: tuple[int, ...], new_tokens: int) -> None:
        self._settings, self._request, self._last_step = settings, request, new_tokens - 1
        self._vocab, device = request.model.config.vocab_size, request.prompt.device
        # As in `transformers`, an end token alone is never a bad word.
        words = [word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in ends]
        named = {*settings.forced_bos_token_id, *settings.forced_eos_token_id}.union(*words)
        if outside := [token for token in named if not 0 <= token < self._vocab]:
            raise ConfigError(
                f"A forced token or a bad word has the id {outside[0]}, but the vocabulary has {self._vocab}."
            )
        longest = max(map(len, words), default=0)
        padded = [[_ANY] * (longest - len(word)) + list(word) for word in words]
        self._words = to_device(torch.tensor(padded, device=HOST), device) if words else None

        def marked(tokens: tuple[int, ...]) -> Tensor | None:
            if not tokens:
                return None
            ids = torch.arange(self._vocab, device=HOST)
            return to_device(torch.isin(ids, torch.tensor(tokens, device=HOST)), device)

        self._ends = marked(ends if settings.min_length or settings.min_new_tokens else ())
        self._first, self._last = marked(settings.forced_bos_token_id), marked(settings.forced_eos_token_id)
        self._never = marked(settings.suppress_tokens)
        self._not_first = marked(settings.begin_suppress_tokens)

    def apply(self, logits: Tensor, step: int) -> Tensor:
        """The `[batch, vocab]` scores from which the new token number `step` is chosen."""
        settings, lengths = self._settings, self._request.lengths[:, None]
        if settings.repetition_penalty != 1 or settings.no_repeat_ngram_size or self._words is not None:
            logits = self._against_history(logits)
        if self._ends is not None:
            if settings.min_new_tokens is None:
                logits = logits.masked_fill(self._ends & (lengths + step < settings.min_length), -math.inf)
            elif step < settings.min_new_tokens:
                logits = logits.masked_fill(self._ends, -math.inf)
        if self._first is not None and step == 0:
            logits = torch.where(lengths == 1, self._first.to(logits.dtype).log(), logits)
        if self._last is not None and step == self._last_step:
            logits = self._last.to(logits.dtype).log().expand_as(logits)
        if self._never is not None:
            logits = logits.masked_fill(self._never, -math.inf)
        if self._not_first is not None and step < 2:
            forced = (lengths == 1) & (self._first is not None)  # The row then begins a step later.
            logits = logits.masked_fill(self._not_first & (forced == bool(step)), -math.inf)
        return logits

    def _against_history(self, logits: Tensor) -> Tensor:
        """Padding, and whatever is not to be banned, points at one more column, which is cut off again."""
        spare = self._vocab
        penalty = self._settings.repetition_penalty
        size = self._settings.no_repeat_ngram_size
        ids, real = self._request.so_far()
        history, scores = ids.masked_fill(~real, spare), F.pad(logits, (0, 1))
        if penalty != 1:
            seen = scores.gather(1, history)
            scores.scatter_(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))

        def ban(phrases: Tensor) -> None:
            """Forbid the last token of each phrase whose other tokens the row ends with."""
            before = phrases[..., :-1]
            tail = F.pad(history, (before.shape[-1] - history.shape[1], 0), value=spare)[:, None]
            matches = ((before == tail) | (before == _ANY)).all(-1)
            scores.scatter_(1, torch.where(matches, phrases[..., -1], spare), -math.inf)

        if 0 < size <= history.shape[1]:
            ban(history.unfold(1, size, 1))
        if self._words is not None:
            ban(self._words)
        return scores[:, :spare]
