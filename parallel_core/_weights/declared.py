"""The base of layers whose parameters are allocated, filled and declared from records."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._weights.initialization import fill
from parallel_core._weights.randomness import derive_key, draw_seed
from parallel_core._weights.sharding import Sharding, is_for_one_rank
from parallel_core._weights.wrappers import refuse_rank_zero_save, refuse_torch_checkpoint
from parallel_core.comm.group import Group
from parallel_core.errors import CheckpointError, ConfigError, InputError


class DeclaredModule(nn.Module):
    """A base for your own layers, and the library's: it makes a parameter from each `Sharding` record.

    The parameters are allocated, filled by their record's `init`, and declared in `shardings()`, so that
    initialisation, the optimizer and checkpoints know them. Where a record has `partial_over`, forward must use
    `self.shardings()[name].complete_grad(parameter)` in the parameter's place.

    Args:
        records: A record for each parameter, by attribute name, or `None` for one that is switched off.
        shapes: Local shapes, where a record's boxes may not tell them: a rank can hold no box at all.
        copies: The group whose ranks hold copies of some random box, if any do. Construction is then collective.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.

    Raises:
        ConfigError: A record has no `init`, and the subclass has no `reset_parameters` of its own.
    """

    def __init__(
        self,
        records: dict[str, Sharding | None],
        *,
        shapes: dict[str, tuple[int, ...]] | None = None,
        copies: Group | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._records = {name: record for name, record in records.items() if record is not None}
        self._copies, self._declared_count = copies, len(records)
        self._for_one_rank = is_for_one_rank(self._records.values())
        unfilled = [name for name, record in self._records.items() if record.init is None]
        if unfilled and type(self).reset_parameters is DeclaredModule.reset_parameters:
            raise ConfigError(f"Nothing would fill {unfilled}. Give each record an init, such as Normal().")
        for name, record in records.items():
            shape = None if record is None else (shapes or {}).get(name) or record.local_shape
            values = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self.reset_parameters()

    def shardings(self) -> dict[str, Sharding]:
        """What this rank holds of each parameter."""
        return dict(self._records)

    def reset_parameters(self) -> None:
        """Draw new weights, with one draw from torch's generator.

        Where ranks hold copies this is collective, so that they agree however they were seeded.
        """
        if any(getattr(self, name).is_meta for name in self._records):
            return
        seed = draw_seed(self._copies)
        for name, record in self._records.items():
            fill(getattr(self, name), record, derive_key(seed, name))

    def _is_as_declared(self, split_tokens: bool) -> bool:
        """A quick test that its records say all there is to say of it, in a place where tokens are split or not."""
        grown = len(self._modules) + len(self._parameters) != self._declared_count
        return not grown and not (split_tokens and self._for_one_rank)

    def _shards(self) -> dict[str, list[Any]]:
        """For each parameter that ranks split, its local shape and its boxes, as plain values that any loader takes."""
        return {
            name: [list(parameter.shape), [[box.name, *box.start, *box.size] for box in record.boxes]]
            for name, record in self._records.items()
            if (parameter := self._parameters.get(name)) is not None
            and any(group.size > 1 for group in record.split_over)
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        refuse_rank_zero_save(
            self, [group for record in self._records.values() for group in record.split_over]
        )
        super()._save_to_state_dict(destination, prefix, keep_vars)
        shards = self._shards()
        for name in () if keep_vars else shards:
            refuse_torch_checkpoint(destination[prefix + name])
        if hasattr(destination, "_metadata") and shards:
            destination._metadata.setdefault(prefix[:-1], {})["shards"] = shards

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        mine = self._shards()
        for name, (shape, boxes) in local_metadata.get("shards", {}).items():
            # A tensor of another shape has been joined or cut since it was saved.
            as_saved = list(getattr(state_dict.get(prefix + name), "shape", [-1])) == shape
            if as_saved and name in mine and mine[name][1] != boxes:
                raise CheckpointError(
                    f"{prefix}{name} in this state dict is another rank's shard: state_dict() holds only what "
                    "its own rank does. Save with dist_checkpointing.save, or save pc.full_state_dict(model) "
                    "and load that with pc.load_full_state_dict."
                )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _with_grad_reduction(self, name: str) -> Tensor:
        """A parameter as forward must use it, or `None` if it is switched off."""
        # A parametrization or a pruning mask puts an attribute in the parameter's place.
        own: dict[str, Any] = self._parameters
        parameter: Tensor = own[name] if name in own else getattr(self, name)
        return parameter if parameter is None else self._records[name].complete_grad(parameter)

    def _check_width(self, x: Tensor, width: int, advice: str = "") -> None:
        if x.ndim == 0 or x.shape[-1] != width:
            raise InputError(
                f"{type(self).__name__} needs {width} features in the last dimension, but the input has "
                f"shape {tuple(x.shape)}.{advice}"
            )
