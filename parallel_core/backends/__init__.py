"""Who does the local arithmetic of a layer. Nothing here communicates."""

from parallel_core.backends.apex import fused_adam
from parallel_core.backends.choice import report, use
from parallel_core.backends.transformer_engine import TransformerEngine

__all__ = ["TransformerEngine", "fused_adam", "report", "use"]
