"""Configs that vary by layer, and the reach of a change. `test_own_mixer.py` extends the library from outside."""

import dataclasses
import json
import re
import sys

import pytest
import torch

import parallel_core as pc
from parallel_core import models, moe, testing, transformer
from parallel_core.attention import Sequences
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact
from tests.harness.launch import ROOT

SIZES = {
    "vocab_size": 31,
    "hidden": 16,
    "layers": 3,
    "heads": 4,
    "kv_heads": 2,
    "ffn_hidden": 24,
    "init_std": 0.2,
}
LOCAL = {"window": 3, "softcap": 2.0, "sinks": True, "value_dim": 6, "rotary": {"theta": 100.0}}
SPECS = (
    models.LayerSpec(mixer_options=LOCAL, ffn_hidden=10, activation="gelu"),
    models.LayerSpec(mixer_options={"rotary": None}, norm="layer", norm_order="post"),
)
VARIED = models.DecoderConfig(**SIZES, layer_specs=SPECS)


def test_a_varied_config_gives_the_blocks_that_it_describes():
    model, ids = models.build(VARIED, dtype=torch.float64), torch.randint(31, (2, 9))
    shared = {"group": None, "dtype": torch.float64}
    heads = {"kv_heads": 2, "qkv_bias": False, "out_bias": False, **shared}
    hidden = model.embedding(ids)
    for index, layer in model.layers.items():
        if int(index) % 2:
            parts = (
                transformer.Attention(16, 4, **heads),
                transformer.MLP(16, 24, activation="silu", gated=True, bias=False, **shared),
            )
            block = transformer.Block(*parts, post_norm=True, norm="layer", norm_eps=1e-6)
        else:
            local = LOCAL | {"rotary": transformer.Rotary(100.0)}
            parts = (
                transformer.Attention(16, 4, **local, **heads),
                transformer.MLP(16, 10, gated=True, bias=False, **shared),
            )
            block = transformer.Block(*parts, norm="rms", norm_eps=1e-6)
        block.load_state_dict(layer.state_dict())
        hidden = block(hidden)
    assert_exact(model(ids).logits, model.head(model.norm(hidden)))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_a_varied_model_has_one_count_of_flops_and_generates_what_it_scores(make_mesh, axis):
    mesh, alone = make_mesh(**{axis: 2}), models.build(VARIED, dtype=torch.float64)
    model, ids = models.build(VARIED, mesh=mesh, dtype=torch.float64), torch.randint(31, (2, 5))
    assert model.flops(2, 9) == alone.flops(2, 9)
    if axis != "cp":
        mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]])
        found = models.generate(model, ids, mask, max_new_tokens=5, log_probs=True)
        row = torch.cat([ids[1, [0, 2, 3]], found.sequences[1, 5:]])[None]
        assert_exact(
            found.log_probs[1, 5:], alone(row[:, :-1], targets=row[:, 1:], log_probs=True).log_probs[0, 2:]
        )
    if axis != "pp":
        testing.assert_matches_single_process(
            lambda layout: models.build(VARIED, mesh=layout, dtype=torch.float64),
            {"input_ids": ids},
            mesh=mesh,
        )


def test_a_config_is_plain_data():
    config = dataclasses.replace(VARIED, moe=models.MoEConfig(num_experts=2, top_k=1, layer_ids=(1,)))
    again = models.DecoderConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(config))))
    assert (again, hash(again)) == (config, hash(config))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"layer_specs": [models.LayerSpec(mixer="mamba")]}, "register_mixer first"),
        (lambda: {"layer_specs": [models.LayerSpec(mixer=torch.nn.Identity)]}, "pass that name"),
        (lambda: {"layer_specs": [models.LayerSpec(mixer_options={"windw": 3})]}, "windw"),
        (lambda: {"layer_specs": [models.LayerSpec(mixer_options={"rotary": transformer.Rotary()})]}, "JSON"),
        (lambda: {"layer_specs": [models.LayerSpec()] * 4}, "at most 3"),
        (lambda: {"layer_specs": SPECS, "moe": models.MoEConfig(num_experts=2, top_k=1)}, "has no use"),
        (lambda: models.register_mixer("attention", print), "other than 'attention'"),
    ],
)
def test_a_spec_that_would_be_ignored_is_refused(make, message):
    with pytest.raises(pc.ConfigError, match=message):
        models.build(models.DecoderConfig(**SIZES, **make()))


def test_the_path_from_the_decoder_to_the_attention_kernel_is_short():
    model, path = models.build(models.DecoderConfig(**SIZES), dtype=torch.bfloat16), []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            frame = sys._getframe() if "flash" in str(func) and not path else None
            while frame := frame and frame.f_back:
                path.extend([frame.f_code.co_qualname] * frame.f_globals["__name__"].startswith("parallel_"))
            return func(*args, **(kwargs or {}))

    with pretending("H100"), Watching():
        model(torch.zeros(1, 4).long())
    assert path[::-1] == [
        "StagedModel.__call__",  # It stands where `nn.Module.__call__` does, before the path begins.
        "Decoder.forward",
        "Block.__call__",  # So does this one, which keeps offload out of a compiled block's graph.
        "Block.forward",
        "Attention.forward",
        "attention",
        "Attend.forward",
        "Flash.forward",
    ]


def test_an_option_of_attention_touches_four_files_and_the_export():
    """Above the layers, only the families that use it name it."""
    naming = [
        path.name
        for package in ("attention", "backends", "context_parallel", "transformer")
        for path in ROOT.glob(f"parallel_core/{package}/**/*.py")
        if re.search(r"(?<!`)softcap(?!=None)", path.read_text())
    ]
    assert sorted(naming) == ["attention.py", "call.py", "core.py", "exported.py", "reference.py"]


def test_sequences_are_immutable():
    layer, x, mask = transformer.Attention(8, 2, group=None), torch.randn(1, 4, 8), torch.ones(1, 4).bool()
    sequences = Sequences(padding_mask=mask)
    with pytest.raises(pc.InputError, match="can't be changed"):
        sequences.padding_mask = None
    layer(x, sequences)
    mask[0, 0] = False
    with pytest.raises(pc.InputError, match="changed in place"):
        layer(x, sequences)


@pytest.mark.parametrize("assign", [setattr, torch.nn.Module.register_module])
def test_experts_that_replace_an_mlp_learn_which_tokens_are_padding(assign):
    block = transformer.Block(transformer.Attention(8, 2, group=None), transformer.MLP(8, 8, group=None))
    assign(block, "mlp", moe.MoE(8, 8, 2, 1, group=None))
    out = block(torch.randn(1, 4, 8), Sequences(padding_mask=torch.tensor([[1, 1, 1, 0]])))
    assert out.tokens_per_expert.sum() == 3


def test_a_mixer_can_read_how_its_tokens_lie():
    x, packed = torch.zeros(7, 3), Sequences("thd", shape=(2, 3), cu_seqlens=[0, 1, 3, 6])
    assert (packed.offsets(x).tolist(), packed.max_length(x)) == ([0, 1, 3, 6], 3)
    assert packed.token_positions(x).tolist() == [0, 0, 1, 0, 1, 2, 0]
    assert packed.valid_mask(x).tolist() == [True] * 6 + [False]
    rows = Sequences("sbhd")
    assert (rows.offsets(torch.zeros(4, 2, 3)).tolist(), rows.valid_mask(torch.zeros(4, 2, 3))) == (
        [0, 4, 8],
        None,
    )
    with pytest.raises(pc.InputError, match="no offsets here"):
        transformer.SplitSequences(packed, group=None).offsets(x[:6])
