"""A checkpoint knows its model: it refuses another, and can build its own."""

import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models, moe
from parallel_core.dist_checkpointing import frozen
from parallel_core.models import description
from parallel_core.transformer import Attention, Rotary
from tests.dist_checkpointing.runs import DENSE, SPARSE, assert_same

SIZES = {"vocab_size": 19, "hidden": 16, "layers": 2, "heads": 2, "ffn_hidden": 6}
TINY = models.DecoderConfig(**SIZES)
SPECS = (models.LayerSpec(), models.LayerSpec(mixer_options={"window": 3}, norm="layer"))
CONFIGS = {
    "decoder": replace(SPARSE, rotary=Rotary(500.0, scaling="linear", factor=2.0), layer_specs=SPECS),
    "bert": models.BertConfig(**SIZES, pad_id=0),
    "t5": models.T5Config(**SIZES, decoder_layers=1, head_dim=4),
}


def load(path, model, **options):
    return ckpt.load(path, {"model": model}, mesh=getattr(model, "mesh", None), **options)


def adapted(config=DENSE, **options):
    model = models.build(config, **options).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("layers.3" in name)
    return model


@pytest.mark.world(1, 2)
def test_trainable_weights_load_only_onto_their_own_base_at_any_layout_and_type(mesh, make_mesh, shared_path):
    staged = make_mesh(pp=mesh.world.size)
    ckpt.save(shared_path, {"model": adapted(SPARSE, mesh=mesh)}, mesh=mesh, trainable_only=True)
    load(shared_path, adapted(SPARSE, mesh=staged))
    load(shared_path, adapted(SPARSE, mesh=make_mesh(ep=mesh.world.size)))
    load(shared_path, adapted(SPARSE, mesh=mesh).bfloat16(), convert_dtype=True)
    one_element, reordered = adapted(SPARSE, mesh=mesh), adapted(SPARSE, mesh=mesh)
    if mesh.world.rank == mesh.world.size - 1:
        one_element.embedding.weight.data[0, 0] += 1e-6
    reordered.embedding.weight.data = reordered.embedding.weight.data.flip(1)
    for other in (adapted(SPARSE, mesh=staged, seed=1).half(), one_element, reordered):
        before = pc.full_state_dict(other)
        with pytest.raises(pc.CheckpointError, match=r"embedding\.weight is not the frozen weight"):
            load(shared_path, other, convert_dtype=True, strict=False)
        assert_same(pc.full_state_dict(other), before)
    load(shared_path, reordered, allow_changes=["frozen"])
    with pytest.raises(pc.CheckpointError, match="trainable_only"):
        models.from_checkpoint(shared_path, mesh=mesh)


def test_later_saves_read_a_frozen_weight_again_only_if_it_has_changed(tmp_path, monkeypatch):
    model, counts, to_host = adapted(), [], frozen._to_host
    monkeypatch.setattr(frozen, "_to_host", lambda rows: counts.append(len(rows)) or to_host(rows))

    def sums():
        counts.clear()
        ckpt.save(tmp_path, {"model": model}, mesh=None, trainable_only=True)
        summed = counts[1]
        load(tmp_path, model)
        return summed

    assert sums() > 20
    assert sums() == 0
    model.embedding.weight[0, 0] += 1
    model.norm.weight.data.mul_(2)
    assert sums() == 2


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (TINY, {"heads": 4}),
        (TINY, {"activation": "gelu"}),
        (TINY, {"rotary": Rotary(interleaved=True)}),
        (TINY, {"rotary": Rotary(fraction=0.5)}),
        (TINY, {"layer_specs": (models.LayerSpec(mixer_options={"rotary": None}),)}),
        (TINY, {"layer_specs": (models.LayerSpec(norm_order="post"),)}),
        (SPARSE, {"moe": replace(SPARSE.moe, scoring="sigmoid")}),
        (CONFIGS["bert"], {"heads": 4}),
        (CONFIGS["t5"], {"scale_output": False}),
    ],
)
def test_weights_are_refused_by_a_model_that_would_read_them_otherwise(tmp_path, config, change):
    ckpt.save(tmp_path, {"model": models.build(config).pipeline()}, mesh=None)
    other = models.build(replace(config, **change))
    with pytest.raises(pc.CheckpointError, match=r"model was saved with \S+=.+, not .*allow_changes"):
        load(tmp_path, other, strict=False)
    load(tmp_path, other, strict=False, allow_changes=[*change, "kv_heads", "head_dim"])


def test_attention_alone_refuses_another_number_of_heads(tmp_path):
    ckpt.save(tmp_path, {"model": nn.Sequential(Attention(16, heads=2, group=None))}, mesh=None)
    with pytest.raises(pc.CheckpointError, match="model/0 was saved with heads=2, not 4"):
        load(tmp_path, nn.Sequential(Attention(16, heads=4, group=None)))


def test_changes_that_training_makes_on_purpose_load(tmp_path, caplog):
    ckpt.save(tmp_path, {"model": models.build(TINY)}, mesh=None)
    spec = models.LayerSpec(norm="rms", mixer_options={"rotary": {"theta": 10_000}})
    same = replace(TINY, kv_heads=2, head_dim=8, hidden_dropout=0.1, layer_specs=(spec,))
    load(tmp_path, models.build(same))
    assert load(tmp_path, models.build(replace(TINY, layers=1)), strict=False).unexpected
    assert not caplog.text
    load(tmp_path, models.build(replace(TINY, rotary=Rotary(1e6))))
    assert "theta from 10000.0 to 1000000.0" in caplog.text


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_is_built_from_its_checkpoint_at_another_layout(mesh, make_mesh, shared_path, name):
    saved = models.build(CONFIGS[name], mesh=make_mesh(pp=mesh.world.size), seed=3, dtype=torch.float64)
    ckpt.save(shared_path, {"net": saved.pipeline(), "step": 1}, mesh=saved.mesh)
    for layout in dict.fromkeys([mesh, saved.mesh]):
        model = models.from_checkpoint(shared_path, mesh=layout, recompute="full")
        assert (type(model), model.config, model.training) == (type(saved), saved.config, False)
        assert_same(pc.full_state_dict(model), pc.full_state_dict(saved))


def test_a_rebuilt_model_generates_and_exports_as_the_saved_one(tmp_path):
    values = {"model_type": "llama", "vocab_size": 19, "hidden_size": 16, "intermediate_size": 6}
    values |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": [3, 4], "bos_token_id": 7}
    saved = models.build(values).eval()
    ckpt.save(tmp_path / "step", {"model": saved}, mesh=None)
    model, prompt = models.from_checkpoint(tmp_path / "step"), torch.arange(12).view(4, 3)
    assert model.special_tokens == saved.special_tokens
    assert_same(*(tuple(models.generate(one, prompt, max_new_tokens=9)) for one in (model, saved)))
    for name, one in (("saved", saved), ("rebuilt", model)):
        models.save_pretrained(one, tmp_path / name)
    files = [{p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("saved", "rebuilt")]
    assert files[0] == files[1]
    assert json.loads(files[1]["config.json"])["bos_token_id"] == 7


def test_one_model_is_chosen_of_several_also_from_inside_another_module(tmp_path):
    actor, critic = models.build(TINY, seed=1), models.build(TINY, seed=2)
    state = {"actor": actor, "critic": nn.ModuleDict({"body": critic, "norm": nn.LayerNorm(16)})}
    ckpt.save(tmp_path, state, mesh=None)
    with pytest.raises(pc.ConfigError, match="'actor', 'critic/body'"):
        models.from_checkpoint(tmp_path)
    assert_same(models.from_checkpoint(tmp_path, key="critic").state_dict(), critic.state_dict())
    model = models.from_checkpoint(tmp_path, key="actor", dtype=torch.float64, norm_eps=1e-3)
    assert_same(pc.full_state_dict(model), pc.full_state_dict(actor.double()))
    assert model.config.norm_eps == 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["config"].pop("norm_eps"), None),
        (lambda record: record["config"].update(later_field=1), "later_field.*upgrade"),
        (lambda record: record["config"].update(layers=10**9), "too few"),
        (lambda record: record["config"].update(layers=1), "only one of them has model/layers.1"),
        (lambda record: record["config"].update(layer_specs=[{"mixer": "this.s"}]), "register_mixer"),
        (lambda record: record.update(kind="this.Config"), "can't be used"),
        (lambda record: record.update(special_tokens=3), "records the config of no model"),
    ],
)
def test_a_stored_config_is_only_data_and_absent_fields_take_their_defaults(
    tmp_path, monkeypatch, change, message
):
    model = models.build(TINY)
    change(record := model.checkpoint_config())
    with monkeypatch.context() as patch:
        patch.setattr(description, "checkpoint_config", lambda _: record)
        ckpt.save(tmp_path, {"model": model}, mesh=None)
    if message is None:
        assert models.from_checkpoint(tmp_path).config == TINY
        return
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.from_checkpoint(tmp_path)
    assert "this" not in sys.modules


def test_what_a_config_cannot_build_is_refused(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Mine(models.DecoderConfig):
        gain: float = 1.0

    class Doubled(nn.RMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    extended, mine, swapped = (models.build(TINY) for _ in range(3))
    extended.value_head, mine.config = nn.Linear(16, 1), Mine(**SIZES)
    swapped.norm = Doubled(16)
    for model, message in (
        (extended, "value_head"),
        (swapped, "norm ran .*Doubled"),
        (mine, "your own class, 'Mine'"),
    ):
        ckpt.save(tmp_path, {"model": model}, mesh=None)
        with pytest.raises(pc.CheckpointError, match=message):
            models.from_checkpoint(tmp_path)
    load(tmp_path, mine)
    mine.config = Mine(**SIZES, gain=2.0)
    with pytest.raises(pc.CheckpointError, match=r"gain=1\.0, not 2\.0"):
        load(tmp_path, mine)
    with pytest.raises(pc.CheckpointError, match="version 1"):
        models.from_checkpoint(Path(__file__).parent / "version-1")


@pytest.mark.world(2)
def test_copies_that_differ_are_refused_or_stored_as_the_first_ranks(make_mesh, shared_path):
    mesh = make_mesh()

    def trained(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(4)), nn.BatchNorm1d(9))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(3, 9)).square().sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    def assert_stored(expected):
        ckpt.load(shared_path, (state := trained(7)), mesh=mesh)
        assert_same(state["model"].state_dict(), expected["model"].state_dict())
        assert_same(state["optimizer"].state_dict()["state"], expected["optimizer"].state_dict()["state"])

    state = trained(0)
    for statistic in state["model"].buffers():
        statistic += mesh.world.rank
    ckpt.save(shared_path, state, mesh=mesh)
    state = trained(mesh.world.rank)
    for save in (partial(ckpt.save, shared_path), ckpt.to_torch):
        with pytest.raises(pc.CommError, match=r"copies differ in 0\.weight"):
            save(state, mesh=mesh)
    assert_stored(trained(0))
    pc.allow_drift(state["model"])
    ckpt.save(shared_path, state, mesh=mesh)
    assert_stored(trained(0))


@pytest.mark.parametrize("change", [{"activation": "gelu"}, {"swiglu_limit": 7.0}])
def test_experts_outside_a_model_refuse_another_activation(tmp_path, change):
    saved, other = (moe.Experts(4, 6, 2, group=None, **options) for options in ({}, change))
    ckpt.save(tmp_path, {"experts": saved}, mesh=None)
    with pytest.raises(pc.CheckpointError, match=f"saved with {next(iter(change))}="):
        ckpt.load(tmp_path, {"experts": other}, mesh=None)
    ckpt.load(tmp_path, {"experts": other}, mesh=None, allow_changes=[*change])
    assert torch.equal(other.up_weight, saved.up_weight)


@pytest.mark.parametrize("nested", [False, True])
def test_depths_of_multi_token_prediction_can_be_left_out_and_not_made_up(tmp_path, nested):
    model, ids = models.build(replace(TINY, mtp_layers=2)).eval(), torch.arange(6)[None]
    ckpt.save(tmp_path, {"model": torch.nn.Sequential(model) if nested else model}, mesh=None)
    assert torch.equal(models.from_checkpoint(tmp_path, mtp_layers=0)(ids).logits, model(ids).logits)
    first = models.from_checkpoint(tmp_path, mtp_layers=1)(ids, targets=ids).mtp_loss_sums
    assert torch.equal(first, model(ids, targets=ids).mtp_loss_sums[:1])
    with pytest.raises(pc.CheckpointError, match=r"mtp\.2"):
        models.from_checkpoint(tmp_path, mtp_layers=3)
    with pytest.raises(pc.ConfigError, match=r"Unknown option mtp_num_layers.*mtp_layers"):
        models.from_checkpoint(tmp_path, mtp_num_layers=0)
