"""torchtitan's Llama 3, with its default attention, compiled regions and chunked loss, and without its trainer.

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

from benchmarks.llama_workload import NORM_EPS, ROPE_BASE, Batch, Documents, Shape, Trainer, attend
from benchmarks.workloads import Workload, training_dtype

# Its expert layers import these from torch 2.15, and a Llama never uses them.
for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(_name, object)

from torchtitan.components.loss import ChunkedLossWrapper  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.local_compile import apply_local_compile  # noqa: E402
from torchtitan.models.common import ComplexRoPE  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.llama3 import flavors  # noqa: E402
from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter  # noqa: E402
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
    model.load_state_dict(Llama3StateDictAdapter(config, None).from_hf(shape.weights(device)))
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
    """It takes all rows as one packed row."""
    model = _model(Shape(*shape), rows * length, device, quick)
    batch = Batch.draw(rows, length, packed, model.config.vocab_size, device)
    ids, targets, positions = (x.flatten() for x in batch[:3])
    metadata, count = model._get_attention_metadata(positions), torch.tensor(targets.numel(), device=device)
    head = ChunkedLossWrapper.Config().build()
    head.set_lm_head(model.lm_head)

    def loss() -> Tensor:
        return head(model(ids, positions, metadata), targets, count)[0]

    return Trainer(model, loss, model.layers["0"].attention_norm.weight, microbatches).workload()
