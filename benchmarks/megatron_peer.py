"""megatron-core's side of the benchmarks, on its local layer spec (no Transformer Engine).

Importing this on a machine with no GPU patches torch, so only `benchmarks.worker` may import it.
"""

from __future__ import annotations

import contextlib
import warnings
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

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
from benchmarks.workloads import Workload, forward_backward, seeded, token_ids, training_dtype, weight

warnings.simplefilter("ignore")  # It warns of every optional package that it lacks.

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer import TransformerConfig, spec_utils  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

RANK, WORLD = dist.get_rank(), dist.get_world_size()
parallel_state.initialize_model_parallel(WORLD)
# Without Transformer Engine, 0.16 tests this name for None but never defines it.
vars(moe_utils).setdefault("te_general_gemm", None)
if torch.cuda.is_available():
    tensor_parallel.model_parallel_cuda_manual_seed(0)
else:
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    Tensor.cuda = lambda self, *_, **__: self
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_, **__: contextlib.nullcontext()
    # The cache of 0.21 is keyed by a CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: (self.get_emb(length, offset), 1.0)


def build_module(spec: Any, *, config: TransformerConfig) -> Any:
    """In 0.21 the spec of an MLP is a function."""
    if isinstance(spec, partial):
        return spec(
            config=config, pg_collection=ProcessGroupCollection.use_mpu_process_groups(), is_mtp_layer=False
        )
    return spec_utils.build_module(spec, config=config)


def _config(hidden: int, ffn_hidden: int, heads: int, layers: int = 1, **options: Any) -> TransformerConfig:
    return TransformerConfig(
        num_layers=layers,
        hidden_size=hidden,
        ffn_hidden_size=ffn_hidden,
        num_attention_heads=heads,
        tensor_model_parallel_size=WORLD,
        use_cpu_initialization=True,
        perform_initialization=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **options,
    )


@torch.no_grad()
def _load(module: Any, name: str, *shape: int, dim: int | None = None) -> None:
    """Give a module its share of the logical weight and bias, where `dim` is the one that is split."""
    for kind, size in (("weight", shape), ("bias", shape[:1])):
        if getattr(module, kind, None) is not None:
            whole = weight(f"{name}.{kind}", *size)
            getattr(module, kind).copy_(
                whole if dim is None or dim >= len(size) else whole.chunk(WORLD, dim)[RANK]
            )


def _load_mlp(module: Any, prefix: str, hidden: int, ffn_hidden: int) -> None:
    _load(module.linear_fc1, f"{prefix}up", ffn_hidden, hidden, dim=0)
    _load(module.linear_fc2, f"{prefix}down", hidden, ffn_hidden, dim=1)


@torch.no_grad()
def _load_qkv(linear: Any, prefix: str, hidden: int, heads: int) -> None:
    """Its rows go head by head, each with its query, key and value."""
    for kind, size in (("weight", (hidden, hidden)), ("bias", (hidden,))):
        parts = [weight(f"{prefix}{part}.{kind}", *size).unflatten(0, (heads, -1)) for part in "qkv"]
        getattr(linear, kind).copy_(torch.cat(parts, 1).flatten(0, 1).chunk(WORLD)[RANK])


def _later_tokens(length: int, device: torch.device) -> Tensor:
    """The causal mask, which it would otherwise make again in every layer."""
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)


def mlp(device: torch.device, *, tokens: int, hidden: int, ffn_hidden: int) -> Workload:
    """The sequence-parallel MLP. The all-reduce of the last bias's gradient, which it puts off, is left out."""
    config = _config(hidden, ffn_hidden, WORLD, sequence_parallel=WORLD > 1)
    module = build_module(get_gpt_layer_local_spec().submodules.mlp, config=config).to(device)
    _load_mlp(module, "", hidden, ffn_hidden)
    x, grad = (seeded(name, tokens, 1, hidden).chunk(WORLD)[RANK].to(device) for name in ("x", "grad"))
    x.requires_grad_()

    def step() -> dict[str, Tensor]:
        out = torch.add(*module(x))
        out.backward(grad)
        return {"output": out, "input gradient": x.grad, "weight gradient": module.linear_fc1.weight.grad}

    return forward_backward(step, [x, *module.parameters()])


def gpt(
    device: torch.device, *, tokens: int, hidden: int, heads: int, layers: int, vocab: int, fusions: bool
) -> Workload:
    """GPT-2's architecture. Without Transformer Engine or Apex, its norms refuse sequence parallelism."""
    config = _config(
        hidden, 4 * hidden, heads, layers, cross_entropy_loss_fusion=fusions, bias_dropout_fusion=fusions
    )
    model = GPTModel(
        config, get_gpt_layer_local_spec(), vocab, tokens, share_embeddings_and_output_weights=True
    )
    table = model.to(device).embedding.word_embeddings
    _load(table, "embedding", vocab, hidden, dim=0)
    _load(model.embedding.position_embeddings, "positions", tokens, hidden)
    _load(model.decoder.final_layernorm, "norm", hidden)
    for index, layer in enumerate(model.decoder.layers):
        _load(layer.input_layernorm, f"layers.{index}.attention_norm", hidden)
        _load_qkv(layer.self_attention.linear_qkv, f"layers.{index}.attention.", hidden, heads)
        _load(layer.self_attention.linear_proj, f"layers.{index}.attention.out", hidden, hidden, dim=1)
        _load(layer.pre_mlp_layernorm, f"layers.{index}.mlp_norm", hidden)
        _load_mlp(layer.mlp, f"layers.{index}.mlp.", hidden, 4 * hidden)
    ids, targets = (some.to(device) for some in token_ids(1, tokens, vocab))
    positions, mask = torch.arange(tokens, device=device)[None], _later_tokens(tokens, device)

    def step() -> dict[str, Tensor]:
        loss = model(ids, positions, mask, labels=targets).sum()
        loss.backward()
        return {"loss": loss, "embedding gradient": table.weight.grad}

    return forward_backward(step, model.parameters())


def llama_layer_bytes(
    device: torch.device,
    *,
    tokens: int,
    hidden: int,
    ffn_hidden: int,
    heads: int,
    kv_heads: int,
    selective: bool,
) -> int:
    """The bytes that one bf16 Llama layer keeps for backward on this rank."""
    from tests.harness.compare import saved_bytes

    config = _config(
        hidden,
        ffn_hidden,
        heads,
        num_query_groups=kv_heads,
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        bias_activation_fusion=True,
        add_bias_linear=False,
        masked_softmax_fusion=False,
        attention_softmax_in_fp32=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        recompute_granularity="selective" if selective else None,
    )
    layer = build_module(get_gpt_layer_local_spec(normalization="RMSNorm"), config=config).to(
        device, torch.bfloat16
    )
    angles = RotaryEmbedding(hidden // heads, 1.0, use_cpu_initialization=True)(tokens)
    x = seeded("x", tokens, 1, hidden).to(device, torch.bfloat16).requires_grad_()
    with saved_bytes(layer) as saved:
        _held = layer(x, _later_tokens(tokens, device), rotary_pos_emb=angles)
    return sum(saved.values())


class _FusedAttention(torch.nn.Module):
    """In place of the local spec's attention, which keeps every score and can't take packed rows."""

    documents: Documents | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        return attend(*(x.transpose(0, 1) for x in (q, k, v)), self.documents).transpose(0, 1).flatten(2)


@cache
def _llama(shape: Shape, length: int, device: torch.device, fusions: bool) -> Any:
    return _decoder(shape, length, shape.weights(device), fusions)


def _decoder(shape: Shape, length: int, weights: dict[str, Tensor], fusions: bool, **more: Any) -> Any:
    """A Llama; or with the options in `more`, a Qwen3-MoE. `weights` have the names of `transformers`."""
    device = weights["model.norm.weight"].device
    dtype, experts = training_dtype(device), more.get("num_moe_experts")
    config = _config(
        shape.hidden,
        shape.ffn_hidden,
        shape.heads,
        shape.layers,
        num_query_groups=shape.kv_heads,
        normalization="RMSNorm",
        layernorm_epsilon=NORM_EPS,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        bias_activation_fusion=fusions,
        bias_dropout_fusion=fusions,
        cross_entropy_loss_fusion=fusions,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        **more,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    options = {"position_embedding_type": "rope", "rotary_base": ROPE_BASE}
    model = GPTModel(
        config, spec, shape.vocab, length, share_embeddings_and_output_weights=shape.tied, **options
    )
    drawn = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in weights.items()}
    values = {
        model.embedding.word_embeddings: drawn["embed_tokens"],
        model.decoder.final_layernorm: drawn["norm"],
    }
    if not shape.tied:
        values[model.output_layer] = drawn["lm_head"]
    for index, layer in enumerate(model.decoder.layers):
        own = {name.split(".")[-1]: x for name, x in drawn.items() if name.startswith(f"layers.{index}.")}
        # Its rows go by key/value head, each after the queries that share it.
        groups = [own[f"{part}_proj"].unflatten(0, (shape.kv_heads, -1)) for part in "qkv"]
        values |= {
            layer.input_layernorm: own["input_layernorm"],
            layer.self_attention.linear_qkv: torch.cat(groups, 1).flatten(0, 1),
            layer.self_attention.linear_proj: own["o_proj"],
            layer.pre_mlp_layernorm: own["post_attention_layernorm"],
        }
        mlps = {"mlp": layer.mlp}
        if experts:
            norms = layer.self_attention.q_layernorm, layer.self_attention.k_layernorm
            values |= {norms[0]: own["q_norm"], norms[1]: own["k_norm"], layer.mlp.router: own["gate"]}
            mlps = {f"mlp.experts.{e}": each for e, each in enumerate(layer.mlp.experts.local_experts)}
        for name, each in mlps.items():
            gate, up, down = (drawn[f"layers.{index}.{name}.{part}_proj"] for part in ("gate", "up", "down"))
            values |= {each.linear_fc1: torch.cat([gate, up]), each.linear_fc2: down}
        layer.self_attention.core_attention = _FusedAttention()
    for module, value in values.items():
        module.weight.data = value
    return model.to(device)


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
    """Positions run on through a packed row. Rotations depend only on distances, so the result is the same."""
    model = _llama(Shape(*shape), length, device, not quick)
    return _workload(model, Batch.draw(rows, length, packed, model.vocab_size, device), microbatches)


def moe_step(device: torch.device, *, folder: str, quick: bool, rows: int, length: int) -> Workload:
    """Its grouped experts need Transformer Engine, so they run one after another."""
    given, weights = read_export(folder, device)
    heads, width = (given.num_attention_heads, given.num_key_value_heads), given.moe_intermediate_size
    shape = Shape(given.hidden_size, width, given.num_hidden_layers, *heads, given.vocab_size, tied=False)
    model = _decoder(
        shape,
        length,
        weights,
        not quick,
        kv_channels=given.head_dim,
        qk_layernorm=True,
        num_moe_experts=given.num_experts,
        moe_ffn_hidden_size=width,
        moe_router_topk=given.num_experts_per_tok,
        moe_router_load_balancing_type="none",
    )
    return _workload(model, Batch.draw(rows, length, False, shape.vocab, device), 1)


def _workload(model: Any, batch: Batch, microbatches: int) -> Workload:
    ids, targets, positions, documents = batch

    def loss() -> Tensor:
        _FusedAttention.documents = documents
        return model(ids, positions, None, labels=targets).mean()

    return Trainer(model, loss, model.decoder.layers[0].input_layernorm.weight, microbatches).workload()
