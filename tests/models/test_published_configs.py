"""Large models as their makers publish them: parameter counts, FLOPs, the pipeline's cut, and a step on 1,024 ranks."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from parallel_core import models
from parallel_core._weights.logical import held_tensors
from parallel_core.models.cutting import cut
from tests.harness.sampling import ALL

YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
DEEPSEEK_V3 = {
    **{"model_type": "deepseek_v3", "vocab_size": 129_280, "hidden_size": 7168, "num_hidden_layers": 61},
    **{"intermediate_size": 18_432, "num_attention_heads": 128, "num_key_value_heads": 128},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1},
    **{"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "ep_size": 1},
    **{"first_k_dense_replace": 3, "moe_layer_freq": 1, "norm_topk_prob": True, "scoring_func": "sigmoid"},
    **{"topk_method": "noaux_tc", "num_nextn_predict_layers": 1, "max_position_embeddings": 163_840},
    **{"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10_000},
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, **YARN},
    "quantization_config": {
        **{"quant_method": "fp8", "fmt": "e4m3"},
        **{"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    },
}
GPT_OSS_120B = {
    **{"model_type": "gpt_oss", "vocab_size": 201_088, "hidden_size": 2880, "num_hidden_layers": 36},
    **{"intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
    **{"num_local_experts": 128, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0},
    **{"attention_bias": True, "sliding_window": 128, "initial_context_length": 4096, "rms_norm_eps": 1e-5},
    **{"max_position_embeddings": 131_072, "router_aux_loss_coef": 0.9, "pad_token_id": 199_999},
    **{"tie_word_embeddings": False, "rope_theta": 150_000, "quantization_config": {"quant_method": "mxfp4"}},
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, **YARN},
}
GEMMA_3_27B = {
    "model_type": "gemma3",
    "text_config": {
        **{"model_type": "gemma3_text", "hidden_size": 5376, "num_hidden_layers": 62, "head_dim": 128},
        **{"intermediate_size": 21_504, "num_attention_heads": 32, "num_key_value_heads": 16},
        **{"query_pre_attn_scalar": 168, "sliding_window": 1024},
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {"model_type": "siglip_vision_model", "hidden_size": 1152, "num_hidden_layers": 27},
}
QWEN3_NEXT_80B = {
    **{"model_type": "qwen3_next", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48},
    **{"intermediate_size": 5120, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4},
    **{"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "norm_topk_prob": True},
    **{"shared_expert_intermediate_size": 512, "decoder_sparse_step": 1, "mlp_only_layers": []},
    **{"partial_rotary_factor": 0.25, "rope_theta": 10_000_000, "max_position_embeddings": 262_144},
    **{"use_sliding_window": False, "tie_word_embeddings": False, "rms_norm_eps": 1e-6},
}
# A chunk of 64: keys against keys and queries, the solve, the mixing of values, and three products with the state.
DELTA_RULE = 64 * (2 * 16 * 128 + 32 * 128 + 2 * 32 * 128) + 3 * 32 * 128 * 128


class Published(NamedTuple):
    """A model.

    Attributes:
        config: Its `config.json`.
        count: The parameters of its text model, with the routers' biases and without multi-token prediction.
        mixing: From a layer's index and the length, its multiplications for a token beyond those of its linears.
        period: So many of its first layers hold every kind.
        layout: One for 1,024 ranks.
    """

    config: dict
    count: int
    mixing: Callable
    period: int
    layout: dict


PUBLISHED = {
    "DeepSeek-V3": Published(
        DEEPSEEK_V3, 671_026_419_200, lambda i, length: 128 * 320 * length, 4, {"tp": 4, "ep": 256}
    ),
    "gpt-oss-120b": Published(
        GPT_OSS_120B,
        116_829_156_672,
        lambda i, length: 64 * 128 * (length if i % 2 else 128),
        2,
        {"tp": 2, "ep": 32},
    ),
    "Gemma 3 27B": Published(
        GEMMA_3_27B,
        27_009_346_304,
        lambda i, length: 32 * 256 * (length if i % 6 == 5 else 1024),
        6,
        {"tp": 4, "cp": 2},
    ),
    "Qwen3-Next-80B": Published(
        QWEN3_NEXT_80B,
        79_674_391_296,
        lambda i, length: 16 * 512 * length if i % 4 == 3 else DELTA_RULE,
        4,
        {"tp": 2, "ep": 64},
    ),
}
every_model = pytest.mark.parametrize("name", PUBLISHED)


@every_model
def test_parameters_flops_and_the_cut_follow_the_published_sizes(name):
    values, count, mixing, _, _ = PUBLISHED[name]
    model = models.build(values, device="meta")
    config = model.config
    shapes = {box.name: box.shape for entry in held_tensors(model) for box in entry.sharding.boxes}
    assert sum(map(math.prod, shapes.values())) == count

    linears = Counter()
    for tensor, shape in shapes.items():
        if tensor.startswith("layers.") and len(shape) == 2:
            share = config.moe.top_k / config.moe.num_experts if ".experts." in tensor else 1
            linears[int(tensor.split(".")[1])] += share * math.prod(shape)

    def units(length):
        layers = [linears[i] + mixing(i, length) for i in range(config.layers)]
        return [0, *layers, config.hidden * config.vocab_size]

    assert model.flops(1, 4096) == pytest.approx(6 * 4096 * sum(units(4096)), rel=1e-12)
    costs = units(1024)
    stages = [
        sum(costs[i] for i in part) for part in cut(model._costs([*model.layers.values()]), range(8), None)
    ]
    assert max(stages) < sum(stages) / 8 + max(costs[1:-1])


@every_model
def test_a_step_on_1024_ranks_fits_a_card(name):
    """`make test-all` takes every layer, in about 8 seconds for each model."""
    values, _, _, period, layout = PUBLISHED[name]
    if not ALL:
        values = values.get("text_config", values) | {"num_hidden_layers": period}
    pp = 4 if ALL else 1
    report = models.dry_run(
        values, world_size=1024, rank=1023, length=4096, dtype=torch.bfloat16, pp=pp, **layout
    )
    assert all(report.bytes_sent[axis] for axis in (*layout, "dp_cp"))
    assert report.parameter_bytes < report.peak_bytes < 72e9
