"""The mixture-of-experts layers of a decoder: their config, how one is built, and what they hand on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from parallel_core.errors import ConfigError, require_choice, require_positive
from parallel_core.moe import MoE, MoEOutput
from parallel_core.moe.dispatcher import check_capacity
from parallel_core.moe.router import Scoring, check_routing
from parallel_core.transformer import MLP

if TYPE_CHECKING:
    from parallel_core.models.config import DecoderConfig
    from parallel_core.models.parts import BuildOptions

_ROUTING = ("scoring", "renormalize", "balance_loss", "z_loss", "bias_rate", "capacity", "capacity_factor")


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A decoder's experts. They share its `activation`, `gated` and `mlp_bias`.

    Fields that are not listed mean what they do for `moe.MoE`. The losses' weights apply to each layer.

    Attributes:
        ffn_hidden: Each expert's inner width; by default the decoder's.
        shared_ffn_hidden: The inner width of all the shared experts together, if there are any.
        layer_ids: The indices of the layers that have experts; by default all. The others have an MLP.
    """

    num_experts: int
    top_k: int
    ffn_hidden: int | None = None
    shared_ffn_hidden: int | None = None
    layer_ids: tuple[int, ...] | None = None
    scoring: Scoring = "softmax"
    renormalize: bool = True
    balance_loss: float = 0.01
    z_loss: float = 0.0
    bias_rate: float = 0.0
    capacity: int | None = None
    capacity_factor: float | None = None

    def __post_init__(self) -> None:
        rates = {name: getattr(self, name) for name in ("balance_loss", "z_loss", "bias_rate")}
        check_routing(self.num_experts, self.top_k, self.scoring, **rates)
        check_capacity(self.capacity, self.capacity_factor)
        require_choice("renormalize", self.renormalize, (False, True))
        widths = {"ffn_hidden": self.ffn_hidden, "shared_ffn_hidden": self.shared_ffn_hidden}
        require_positive(**{name: width for name, width in widths.items() if width is not None})
        if self.layer_ids is not None:
            listed = isinstance(self.layer_ids, tuple | list | range)
            if not (
                listed
                and self.layer_ids
                and all(type(index) is int and index >= 0 for index in self.layer_ids)
            ):
                raise ConfigError(
                    f"layer_ids must hold one or more indices from 0 up, but is {self.layer_ids!r}."
                )
            object.__setattr__(self, "layer_ids", tuple(sorted(set(self.layer_ids))))


def check_mixture(moe: object, layers: int) -> None:
    if not isinstance(moe, MoEConfig | None):
        raise ConfigError(f"moe must be a models.MoEConfig or None, but is {moe!r}.")
    if moe is not None and moe.layer_ids and moe.layer_ids[-1] >= layers:
        raise ConfigError(f"moe.layer_ids is {moe.layer_ids}, but the model's layers are 0 to {layers - 1}.")


def _experts_at(config: DecoderConfig, index: int) -> MoEConfig | None:
    moe = config.moe
    return moe if moe is not None and (moe.layer_ids is None or index in moe.layer_ids) else None


def active_width(config: DecoderConfig, index: int) -> int:
    """The inner width that one token passes through in a layer."""
    moe = _experts_at(config, index)
    if moe is None:
        return config.ffn_hidden
    return moe.top_k * (moe.ffn_hidden or config.ffn_hidden) + (moe.shared_ffn_hidden or 0)


def feed_forward(config: DecoderConfig, parts: BuildOptions, index: int) -> MLP | MoE:
    """The second half of a layer."""
    options: dict[str, Any] = {
        "activation": config.activation,
        "gated": config.gated,
        "bias": config.mlp_bias,
    }
    options |= parts.weights(config.init_std)
    moe, mesh = _experts_at(config, index), parts.mesh
    if moe is None:
        return MLP(config.hidden, config.ffn_hidden, **options)
    shared = MLP(config.hidden, moe.shared_ffn_hidden, **options) if moe.shared_ffn_hidden else None
    options |= {"group": mesh.ep, "tp_group": mesh.tp, "cp_group": mesh.cp, "expert_tp_group": mesh.expert_tp}
    options |= {name: getattr(moe, name) for name in _ROUTING}
    width = moe.ffn_hidden or config.ffn_hidden
    return MoE(config.hidden, width, moe.num_experts, moe.top_k, shared=shared, **options)


def carry(carried: dict[str, Tensor], result: Tensor | MoEOutput) -> dict[str, Tensor]:
    """What goes on to the next layer, given this one's result. The new keys are fields of `ModelOutput`."""
    if not isinstance(result, MoEOutput):
        return carried | {"hidden": result}
    loss, loads, dropped = result.aux_loss_sum, result.tokens_per_expert[None], result.dropped
    if "aux_loss_sum" in carried:
        loss, dropped = carried["aux_loss_sum"] + loss, carried["dropped"] + dropped
        loads = torch.cat([carried["tokens_per_expert"], loads])
    return carried | {
        "hidden": result.output,
        "aux_loss_sum": loss,
        "tokens_per_expert": loads,
        "dropped": dropped,
    }


def statistics(carried: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `carry` has gathered, if anything."""
    return {
        name: carried[name] for name in ("aux_loss_sum", "tokens_per_expert", "dropped") if name in carried
    }
