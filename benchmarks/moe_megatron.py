"""megatron-core's `MoELayer` on its local spec, with every rank in one ep group. Only the worker imports this."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.megatron_peer import RANK, WORLD, TransformerConfig, build_module, parallel_state
from benchmarks.moe_workload import Layer
from benchmarks.workloads import Workload

mappings = importlib.import_module("megatron.core.tensor_parallel.mappings")
parallel_state.destroy_model_parallel()
parallel_state.initialize_model_parallel(expert_model_parallel_size=WORLD)
if not torch.cuda.is_available():
    # Its all-to-all dispatcher copies the counts to the host on a side stream.
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_: mock.Mock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    # It turns only CUDA counts into arrays, and torch takes no tensors as split sizes.
    _all_to_all = mappings._AllToAll.apply
    mappings._AllToAll.apply = lambda group, x, *splits: _all_to_all(
        group, x, *(sizes.tolist() if torch.is_tensor(sizes) else sizes for sizes in splits)
    )


def moe(device: torch.device, *, dispatcher: str, **sizes: Any) -> Workload:
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec

    layer = Layer(**sizes)
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=layer.hidden,
        moe_ffn_hidden_size=layer.width,
        num_moe_experts=layer.experts,
        moe_router_topk=layer.top_k,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type=dispatcher,
        expert_model_parallel_size=WORLD,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    module = build_module(get_moe_module_spec(use_te=False, num_experts=layer.experts), config=config)
    with torch.no_grad():
        module.router.weight.copy_(layer.router())
        for index, expert in zip(module.local_expert_indices, module.experts.local_experts, strict=True):
            expert.linear_fc1.weight.copy_(layer.up(index))
            expert.linear_fc2.weight.copy_(layer.down(index))
    return layer.workload(module, lambda x: module(x.view(-1, 1, layer.hidden))[0], RANK, device)
