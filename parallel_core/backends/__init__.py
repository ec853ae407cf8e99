"""Who does the local arithmetic of a layer. Nothing here communicates."""

from parallel_core.backends.choice import report, use
from parallel_core.backends.vendor.apex import fused_adam
from parallel_core.backends.vendor.transformer_engine import TransformerEngine
from parallel_core.backends.weight_casts import reuse_weight_casts

__all__ = ["TransformerEngine", "fused_adam", "report", "reuse_weight_casts", "use"]
