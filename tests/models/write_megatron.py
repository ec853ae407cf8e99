"""Has megatron-core write the files in `megatron-checkpoints/`: checkpoints, and the logits that it gets from them.

    torchrun --nproc-per-node 2 -m tests.models.write_megatron [NAME ...]

It needs `make .venv/.peers`, and no GPU. A name ends in the release that is to write it. With no names, those of the
installed release are written.
"""

import argparse
import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import types
import warnings
import zlib
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Its fused functions then run as they are written.
warnings.simplefilter("ignore")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from megatron import core  # noqa: E402
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing import optimizer as optimizer_state  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.fusions.fused_bias_geglu import quick_gelu  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.moe import experts, moe_utils  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

VOCAB, PADDED, LENGTH = 37, 48, 12
LLAMA = {"normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False, "num_query_groups": 2}
LLAMA |= {"position_embedding_type": "rope", "untie_embeddings_and_output_weights": True}
MOE = LLAMA | {"num_experts": 4, "moe_ffn_hidden_size": 8, "moe_token_dispatcher_type": "allgather"}
TP, PP, EP = ({f"{axis}_model_parallel_size": 2} for axis in ("tensor", "pipeline", "expert"))

# The arguments of Megatron-LM's trainer, and three of this script: `singleton`, `grouped` and `bare`.
CASES = {
    "gpt-tp2-0.16": TP | {"bias_gelu_fusion": True},
    "gpt-pp2-0.16": PP | {"bare": True, "params_dtype": torch.bfloat16},
    "llama-pp2-0.16": LLAMA | PP | {"use_rope_scaling": True, "rotary_base": 500_000},
    "llama-tp2-0.16": LLAMA
    | TP
    | {"singleton": True, "add_bias_linear": True, "qk_layernorm": True, "attention_output_gate": True}
    | {"kv_channels": 8, "rotary_percent": 0.5, "rotary_interleaved": True, "no_rope_freq": 2},
    "moe-ep2-0.16": MOE
    | EP
    | {"moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True, "add_qkv_bias": True}
    | {"moe_router_pre_softmax": True},
    "grouped-ep2-0.16": MOE
    | EP
    | {"grouped": True, "moe_layer_freq": [0, 1], "num_experts": 8, "moe_router_score_function": "sigmoid"}
    | {"moe_router_enable_expert_bias": True, "moe_router_topk_scaling_factor": 2.5}
    | {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
    "sinks-ep2-0.16": MOE
    | EP
    | {"singleton": True, "add_bias_linear": True, "num_experts": 2, "softmax_type": "learnable"}
    | {"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": 1.5}
    | {"window_size": (3, 0), "window_attn_skip_freq": 2, "position_embedding_type": "yarn"}
    | {"rotary_scaling_factor": 4.0, "yarn_original_max_position_embeddings": 64, "kv_channels": 8},
    "llama-tp2-0.21": LLAMA | TP,
}
DEFAULTS = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
DEFAULTS |= {"vocab_size": VOCAB, "padded_vocab_size": PADDED, "make_vocab_size_divisible_by": 24}
DEFAULTS |= {"max_position_embeddings": LENGTH, "position_embedding_type": "learned_absolute"}
DEFAULTS |= {"rotary_base": 10_000, "rotary_percent": 1.0, "rope_scaling_factor": 8.0, "num_experts": None}
DEFAULTS |= {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0, "yarn_correction_range_round_to_int": False}
DEFAULTS |= {"mscale": 1.0, "mscale_all_dim": 0.0, "moe_grouped_gemm": False}
DEFAULTS |= dict.fromkeys(("swiglu", "quick_geglu", "bias_gelu_fusion", "use_rope_scaling"), False)
DEFAULTS |= dict.fromkeys(("untie_embeddings_and_output_weights", "singleton", "grouped", "bare"), False)


def run_without_a_gpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.Tensor.cuda = lambda self, *_, **__: self
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_, **__: contextlib.nullcontext()
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: (self.get_emb(length, offset), 1.0)
    vars(moe_utils).setdefault("te_general_gemm", None)
    ones = torch.ones
    torch.ones = lambda *args, **options: ones(*args, **options | {"device": "cpu"})  # For its sliding mask.

    def grouped_matmul(x, weights, counts, trans_b):
        return torch.cat([rows @ w for rows, w in zip(x.split(counts.tolist()), weights, strict=True)])

    experts.gg = mock.Mock(
        ops=types.SimpleNamespace(gmm=grouped_matmul), assert_grouped_gemm_is_available=int
    )


def build(args):
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    config = TransformerConfig(
        **{name: value for name, value in vars(args).items() if name in fields},
        num_moe_experts=args.num_experts,
        gated_linear_unit=args.swiglu or args.quick_geglu,
        activation_func=F.silu if args.swiglu else quick_gelu if args.quick_geglu else F.gelu,
        bias_activation_fusion=args.bias_gelu_fusion,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    if args.position_embedding_type == "yarn":
        vars(config).update({name: value for name, value in vars(args).items() if name.startswith("yarn_")})
        for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
            setattr(config, f"yarn_{name}", getattr(args, name))
    if args.grouped:
        config.moe_grouped_gemm = config.moe_use_legacy_grouped_gemm = True
    if args.num_experts:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization=config.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=config.qk_layernorm, normalization=config.normalization
        )
    model = GPTModel(
        config,
        spec,
        PADDED,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
    )
    for module in model.modules():
        if args.grouped and isinstance(module, experts.GroupedMLP):
            module.config = dataclasses.replace(config)
            module.config.bf16 = True  # It insists, for the sake of the kernel.
    return model.eval()


@torch.no_grad()
def randomize(model, args):
    """Gains and biases too, which would hide errors as ones and zeros. Copies of a weight get the same values."""
    tied = not args.untie_embeddings_and_output_weights
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in (*model.named_parameters(), *biases):
        if tied and name == "output_layer.weight":
            name = "embedding.word_embeddings.weight"
        place = [parallel_state.get_pipeline_model_parallel_rank() * name.startswith("decoder")]
        place.append(
            parallel_state.get_tensor_model_parallel_rank() * getattr(tensor, "tensor_model_parallel", 0)
        )
        place.append(parallel_state.get_expert_model_parallel_rank() * (".experts." in name))
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{place}".encode()))
        is_gain = "norm" in name and name.endswith("weight")
        tensor.copy_((0.3 * torch.randn(tensor.shape, generator=generator) + is_gain).bfloat16())


@torch.no_grad()
def logits_of(model, ids):
    """On the last stage."""
    if not model.pre_process:
        dist.recv(hidden := torch.empty(LENGTH, len(ids), model.config.hidden_size), 0)
        model.set_input_tensor(hidden)
    later = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    out = model(ids, torch.arange(LENGTH).expand_as(ids), None if model.config.window_size else later)
    if not model.post_process:
        dist.send(out.contiguous(), 1)
    return out


def training_state(model, args, metadata):
    """What Megatron-LM's trainer saves. Its `args` have every field of the config, under the trainer's names."""
    weights = model.sharded_state_dict(metadata=metadata)
    stored = {field.name: getattr(model.config, field.name) for field in dataclasses.fields(model.config)}
    stored = {name: value for name, value in stored.items() if not callable(value)} | vars(args)
    stored |= {"group_query_attention": "num_query_groups" in vars(args)}
    stored |= {"model_type": ModelType.encoder_or_decoder, "exit_signal": signal.SIGTERM}
    state = {
        "model": weights,
        "args": argparse.Namespace(**stored),
        "iteration": 100,
        "checkpoint_version": 3.0,
    }
    if args.bias_gelu_fusion:  # One case has an optimizer.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        state["optimizer"] = optimizer.state_dict()
        sharded = optimizer_state.get_param_id_to_sharded_param_map(weights, model.parameters())
        optimizer_state.optim_state_to_sharding_state(state["optimizer"], sharded)
    return state


def write(name):
    args = argparse.Namespace(**DEFAULTS | CASES[name])
    dtype = vars(args).pop("params_dtype", torch.float32)
    parallel_state.initialize_model_parallel(
        **{key: size for key, size in vars(args).items() if key.endswith("_model_parallel_size")}
    )
    model = build(args)
    randomize(model, args)
    ids = torch.randint(VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    logits = logits_of(model, ids)
    folder = Path(name) if args.bare else Path(name, "iter_0000100")
    if dist.get_rank() == dist.get_world_size() - 1:
        shutil.rmtree(name, ignore_errors=True)
        folder.mkdir(parents=True)
        save_file({"ids": ids, "logits": logits[..., :VOCAB].contiguous()}, f"{name}.safetensors")
        if not args.bare:
            Path(name, "latest_checkpointed_iteration.txt").write_text("100")
    dist.barrier()
    metadata = {"singleton_local_shards": args.singleton}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    model.to(dtype)
    state = (
        model.sharded_state_dict(metadata=metadata) if args.bare else training_state(model, args, metadata)
    )
    dist_checkpointing.save(state, str(folder))
    parallel_state.destroy_model_parallel()
    print("Wrote", name, flush=True)


if __name__ == "__main__":
    os.chdir(
        Path(__file__).with_name("megatron-checkpoints")
    )  # The metadata records the path that it is given.
    dist.init_process_group("gloo")
    run_without_a_gpu()
    release = core.__version__.rpartition(".")[0]
    for case in sys.argv[1:] or [name for name in CASES if name.endswith(release)]:
        write(case)
    dist.destroy_process_group()
