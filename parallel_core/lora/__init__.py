"""Low-rank adapters (Hu et al. 2021) on the library's linears and experts, at any layout."""

from parallel_core.lora.applying import apply, disabled, merge

__all__ = ["apply", "disabled", "merge"]
