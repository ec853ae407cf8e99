"""Mixture of experts: a router, an all-to-all dispatcher, grouped experts, and the layer that joins them."""

from parallel_core.moe.dispatcher import TokenDispatcher, TokenRoute
from parallel_core.moe.experts import Experts
from parallel_core.moe.layer import MoE, MoEOutput
from parallel_core.moe.router import Router, Routing, update_biases

__all__ = [
    "Experts",
    "MoE",
    "MoEOutput",
    "Router",
    "Routing",
    "TokenDispatcher",
    "TokenRoute",
    "update_biases",
]
