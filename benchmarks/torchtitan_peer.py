"""torchtitan's Llama 3 and Qwen3-MoE, with their default attention, compiled regions and chunked loss, and no trainer.

Importing this patches torch, so only `benchmarks.worker` may import it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from benchmarks.llama_workload import (
    NORM_EPS,
    ROPE_BASE,
    Batch,
    Documents,
    Shape,
    Trainer,
    attend,
    read_export,
)
from benchmarks.workloads import Workload, training_dtype

# Its expert layers import these from torch 2.15, and use them only in a pipeline.
for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(_name, object)

from torchtitan.components.loss import ChunkedLossWrapper  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.local_compile import apply_local_compile  # noqa: E402
from torchtitan.models.common import ComplexRoPE, CosSinRoPE  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.llama3 import flavors  # noqa: E402
from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter  # noqa: E402
from torchtitan.models.qwen3 import flavors as qwen3  # noqa: E402
from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter  # noqa: E402
from torchtitan.tools import utils  # noqa: E402


def _varlen_on_cpu(
    self: Any, q: Tensor, k: Tensor, v: Tensor, *, attention_metadata: Any, **_: Any
) -> Tensor:
    offsets = attention_metadata.cu_seq_q
    return attend(q[None], k[None], v[None], Documents(offsets.tolist(), offsets, attention_metadata.max_q))[
        0
    ]


if not torch.cuda.is_available():
    attention.VarlenInnerAttention.forward = _varlen_on_cpu
# It insists on FlashAttention 3 or 4 where the card can run them. Without those packages it gets torch's own.
if not find_spec({"FA4": "flash_attn"}.get(utils.get_cuda_flash_attention_impl(), "flash_attn_interface")):
    utils.get_cuda_flash_attention_impl = lambda: None


@cache
def _model(shape: Shape, length: int, device: torch.device, quick: bool) -> Any:
    base = flavors.build_model_config("debugmodel", parallelism=ParallelismConfig())
    layers = flavors._build_llama3_layers(
        n_layers=shape.layers,
        dim=shape.hidden,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        hidden_dim=shape.ffn_hidden,
        rope=ComplexRoPE.Config(dim=shape.hidden // shape.heads, max_context_length=length, theta=ROPE_BASE),
        attn_backend="varlen",
        enable_sp=False,
    )
    return _built(base, layers, shape, length, Llama3StateDictAdapter, shape.weights(device), quick)


def _built(
    base: Any, layers: Any, shape: Shape, length: int, adapter: Any, weights: dict[str, Tensor], quick: bool
) -> Any:
    device = weights["model.norm.weight"].device
    config = replace(
        base,
        max_context_length=length,
        dim=shape.hidden,
        vocab_size=shape.vocab,
        enable_weight_tying=shape.tied,
        tok_embeddings=replace(base.tok_embeddings, num_embeddings=shape.vocab, embedding_dim=shape.hidden),
        norm=replace(base.norm, normalized_shape=shape.hidden, eps=NORM_EPS),
        lm_head=replace(base.lm_head, in_features=shape.hidden, out_features=shape.vocab),
        layers=layers,
    )
    with device:
        model = config.build()
    for weight in model.parameters():  # Casting the model would make its complex rotations real.
        weight.data = weight.data.to(training_dtype(device))
    model.load_state_dict(adapter(config, None).from_hf(weights))
    model._skip_lm_head = True
    apply_local_compile([] if quick else config.local_compile_regions)
    return model


def llama_step(
    device: torch.device,
    *,
    shape: list[Any],
    quick: bool,
    rows: int,
    length: int,
    packed: bool,
    microbatches: int,
) -> Workload:
    model = _model(Shape(*shape), rows * length, device, quick)
    return _workload(model, Batch.draw(rows, length, packed, model.config.vocab_size, device), microbatches)


def moe_step(device: torch.device, *, folder: str, quick: bool, rows: int, length: int) -> Workload:
    given, weights = read_export(folder, device)
    heads = given.num_attention_heads, given.num_key_value_heads
    shape = Shape(given.hidden_size, 0, given.num_hidden_layers, *heads, given.vocab_size, tied=False)
    layers = qwen3._build_qwen3_moe_layers(
        n_layers=shape.layers,
        dim=shape.hidden,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        head_dim=given.head_dim,
        moe_hidden_dim=given.moe_intermediate_size,
        num_experts=given.num_experts,
        top_k=given.num_experts_per_tok,
        rope=CosSinRoPE.Config(dim=given.head_dim, max_context_length=rows * length, theta=ROPE_BASE),
        attn_backend="varlen",
        enable_sp=False,
        enable_ep=False,
    )
    for layer in layers:
        layer.feed_forward.router.aux_loss = None
        for norm in (layer.attention_norm, layer.ffn_norm, layer.attention.qk_norm):
            norm.eps = NORM_EPS
    base = qwen3.build_model_config("debugmodel", parallelism=ParallelismConfig())
    model = _built(base, layers, shape, rows * length, Qwen3StateDictAdapter, weights, quick)
    return _workload(model, Batch.draw(rows, length, False, shape.vocab, device), 1)


def _workload(model: Any, batch: Batch, microbatches: int) -> Workload:
    """It takes all rows as one packed row."""
    device = batch.ids.device
    ids, targets, positions = (x.flatten() for x in batch[:3])
    metadata, count = model._get_attention_metadata(positions), torch.tensor(targets.numel(), device=device)
    head = ChunkedLossWrapper.Config().build()
    head.set_lm_head(model.lm_head)

    def loss() -> Tensor:
        return head(model(ids, positions, metadata), targets, count)[0]

    return Trainer(model, loss, model.layers["0"].attention_norm.weight, microbatches).workload()
