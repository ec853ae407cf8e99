"""What a decoder's experts compute. Nothing here depends on the layout."""

from __future__ import annotations

from dataclasses import dataclass

from parallel_core.errors import ConfigError, require_bool, require_positive
from parallel_core.moe.dispatcher import check_capacity
from parallel_core.moe.router import Scoring, check_groups, check_routing
from parallel_kernels.activations import check_swiglu


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A decoder's experts. They share its `activation`, `gated` and `mlp_bias`.

    Fields that are not listed mean what they do for `moe.MoE`. The losses' weights apply to each layer. The
    `swiglu_` fields are for the routed experts alone.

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
    renormalize: bool | None = None
    balance_loss: float = 0.01
    z_loss: float = 0.0
    bias_rate: float = 0.0
    capacity: int | None = None
    capacity_factor: float | None = None
    route_scale: float = 1.0
    expert_groups: int = 1
    top_groups: int = 1
    logit_bias: bool = False
    choice_bias: bool = False
    shared_gate: bool = False
    score_before_experts: bool = False
    swiglu_alpha: float = 1.0
    swiglu_limit: float | None = None
    swiglu_offset: float = 0.0

    def __post_init__(self) -> None:
        rates = {name: getattr(self, name) for name in ("balance_loss", "z_loss", "bias_rate")}
        check_routing(self.num_experts, self.top_k, self.scoring, self.renormalize, self.route_scale, **rates)
        check_capacity(self.capacity, self.capacity_factor)
        check_groups(self.num_experts, self.top_k, self.expert_groups, self.top_groups)
        check_swiglu(self.swiglu_alpha, self.swiglu_limit, self.swiglu_offset)
        for name in ("logit_bias", "choice_bias", "shared_gate", "score_before_experts"):
            require_bool(**{name: getattr(self, name)})
        if self.shared_gate and self.shared_ffn_hidden is None:
            raise ConfigError("shared_gate=True needs shared experts. Set shared_ffn_hidden.")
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
