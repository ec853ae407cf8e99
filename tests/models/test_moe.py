"""Decoders with experts: every layout against one process, and the balance loss against `transformers`."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import parallel_core as pc
from parallel_core import data_parallel, models, moe
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import gather_values
from parallel_core.testing import assert_matches_single_process
from tests.harness.compare import assert_exact, assert_relative, saved_bytes
from tests.harness.configs import GPT2, LLAMA
from tests.models.family_cases import CASES, their_model

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
EXPERTS = models.MoEConfig(num_experts=3, top_k=2, ffn_hidden=5, balance_loss=0.5, z_loss=0.1)
SPARSE = replace(LLAMA, init_std=0.3, moe=EXPERTS)
MIXED = replace(
    GPT2,
    layers=4,
    init_std=0.3,
    hidden_dropout=0.2,
    moe=replace(EXPERTS, layer_ids=(0, 2), shared_ffn_hidden=4, scoring="sigmoid", bias_rate=0.05),
)
EVERY_OPTION = replace(
    SPARSE,
    mlp_bias=True,
    moe=replace(
        EXPERTS,
        **{"num_experts": 6, "expert_groups": 3, "top_groups": 2, "route_scale": 2.5, "logit_bias": True},
        **{"choice_bias": True, "shared_ffn_hidden": 4, "shared_gate": True, "score_before_experts": True},
        **{"swiglu_alpha": 1.702, "swiglu_limit": 0.3, "swiglu_offset": 1.0},
    ),
)
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "v_half"]


def build(config, mesh=None, **options):
    return models.build(config, mesh=mesh, dtype=torch.float64, **options)


def make_batch(lengths=(5, 2, 0, 4), step=0):
    ids, targets = torch.randint(37, (2, len(lengths), 5), generator=torch.Generator().manual_seed(step))
    real = torch.arange(5) < torch.tensor(lengths)[:, None]
    samples = torch.arange(len(lengths)) + 100 * step
    return {
        "input_ids": ids,
        "attention_mask": real,
        "targets": targets.where(real, -100),
        "sample_ids": samples,
    }


def microbatches(batch, mesh):
    """This data rank's rows, one at a time."""
    rows = torch.arange(len(batch["input_ids"])).tensor_split(mesh.dp.size)[mesh.dp.rank]
    return [{key: value[row, None] for key, value in batch.items()} for row in rows]


def losses(model, batch, _mesh):
    output = model(**batch)
    return output.loss_sum, output.aux_loss_sum


def layouts(*cases):
    """Each case's first entry is the world size."""
    return [pytest.param(*case, marks=pytest.mark.world(world), id=f"{case[:2]}") for world, *case in cases]


@pytest.mark.parametrize(
    ("layout", "options", "config"),
    layouts(
        (2, {"ep": 2}, {}, SPARSE),
        (2, {"ep": 2}, {"recompute": "full"}, MIXED),
        (2, {"tp": 2}, {"recompute": "selective"}, MIXED),
        (2, {"tp": 2}, {"sequence_parallel": False}, SPARSE),
        (2, {"tp": 2, "ep": 2}, {}, SPARSE),
        (2, {"tp": 2, "ep": 2}, {"sequence_parallel": False, "recompute": "selective"}, MIXED),
        (2, {"tp": 2, "expert_tp": 2}, {"recompute": "full"}, MIXED),
        (2, {"tp": 2, "ep": 2}, {"recompute": "selective"}, EVERY_OPTION),
        (2, {"tp": 2, "expert_tp": 2}, {"sequence_parallel": False, "recompute": "full"}, EVERY_OPTION),
        (4, {"ep": 2}, {}, SPARSE),
        (4, {"tp": 2, "ep": 4}, {"recompute": "full"}, MIXED),
    ),
)
def test_layout_equals_one_process(make_mesh, layout, options, config):
    assert_matches_single_process(
        lambda mesh: build(config, mesh, **({} if mesh.world.size == 1 else options)),
        make_batch((5, 2, 3)),
        mesh=make_mesh(**layout),
        run=losses,
    )


@pytest.mark.world(1, 2)
def test_packing_and_padding_leave_the_balance_loss_alone(mesh):
    model, documents = build(SPARSE, mesh), [torch.tensor(some) for some in ([1, 2, 3], [4], [5, 6, 7, 8, 9])]
    separate = [build(SPARSE)(document[None]) for document in documents]
    padded = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_side="left")
    positions = ((padded > 0).cumsum(1) - 1).clamp(min=0)
    for output in (
        model(torch.cat(documents)[None], cu_seqlens=[0, 3, 4, 9]),
        model(padded, padded > 0, position_ids=positions),
    ):
        assert_exact(output.aux_loss_sum, sum(each.aux_loss_sum for each in separate))
        assert_exact(output.tokens_per_expert, sum(each.tokens_per_expert for each in separate))
        assert output.tokens_per_expert.sum(1).tolist() == [18, 18]


@pytest.mark.parametrize(
    ("layout", "schedule"),
    layouts(*[(4, {"pp": 2, "ep": 2}, name) for name in SCHEDULES], (1, {}, "zero_bubble")),
)
def test_every_schedule_equals_one_process(make_mesh, layout, schedule):
    mesh, batch, alone = make_mesh(**layout), make_batch(), build(MIXED)
    expected = alone(**batch)
    (expected.loss_sum + expected.aux_loss_sum).backward()
    model = build(MIXED, mesh, schedule=schedule, recompute="full", recompute_layers=2)
    metrics = model.pipeline().step(microbatches(batch, mesh)).metrics
    for name in ("loss_sum", "aux_loss_sum", "tokens_per_expert"):
        assert_exact(all_reduce(metrics[name].clone(), mesh.dp_cp).wait(), getattr(expected, name))
    assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))


@pytest.mark.parametrize(
    ("layout", "options"),
    layouts(
        (2, {"ep": 2}, {"recompute": "full"}),
        (2, {"tp": 2}, {}),
        (2, {"tp": 2, "expert_tp": 2}, {}),
        (4, {"ep": 2}, {}),
        (4, {"ep": 4}, {}),
        (4, {"pp": 2, "ep": 2}, {"schedule": "zero_bubble_v"}),
    ),
)
def test_training_with_the_distributed_optimizer_equals_one_process(make_mesh, layout, options):
    mesh, settings = make_mesh(**layout), {"lr": 0.1, "momentum": 0.9}
    alone, model = build(MIXED), build(MIXED, mesh, **options)
    plain, pipeline = torch.optim.SGD(alone.parameters(), **settings), model.pipeline()
    optimizer = data_parallel.DistributedOptimizer(
        model, torch.optim.SGD, mesh=mesh, max_grad_norm=1.0, **settings
    )
    for step in range(2):
        batch = make_batch(step=step)
        sum(losses(alone, batch, None)).backward()
        norm = torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        with optimizer.last_backward():
            pipeline.step(microbatches(batch, mesh))
        for each, module, layout in ((plain, alone, None), (optimizer, model, mesh)):
            each.step()
            each.zero_grad()
            moe.update_biases(module, mesh=layout)
        assert float(optimizer.grad_norm) == pytest.approx(norm.item(), rel=1e-10)
    expected = pc.full_state_dict(alone)
    assert expected["layers.0.mlp.router.bias"].any()
    assert_exact(pc.full_state_dict(model), expected)


@pytest.mark.world(2)
def test_the_gradient_norm_does_not_depend_on_placement(make_mesh):
    mesh = make_mesh(ep=2)
    layer = moe.MoE(1, 1, 2, 1, group=mesh.ep)
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    layer.router.weight.grad[0] = 12
    layer.experts.down_weight.grad += 3 + mesh.ep.rank
    assert data_parallel.grad_norm(layer, mesh=mesh) == 13


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "cp"])
def test_the_optimizer_refuses_a_layer_that_was_not_told_of_an_axis(make_mesh, axis):
    mesh = make_mesh(ep=2, **{axis: 2})
    with pytest.raises(pc.LayoutError, match=f"{axis}_group=mesh.{axis}"):
        data_parallel.DistributedOptimizer(moe.MoE(4, 8, 2, 1, group=mesh.ep), torch.optim.SGD, mesh=mesh)


def test_recompute_keeps_less():
    def kept(mode):
        model = build(replace(SPARSE, moe=replace(EXPERTS, ffn_hidden=200)), recompute=mode)
        with saved_bytes(model) as saved:
            _held = model(**make_batch())
        return sum(saved.values())

    activations = 2 * 11 * 2 * 200 * 8  # Layers, real tokens, top-k, width, bytes.
    assert kept("full") < kept("selective") <= kept("none") - activations


def test_a_split_backward_reaches_the_gates_and_biases():
    whole, split = build(EVERY_OPTION), build(EVERY_OPTION, schedule="zero_bubble", recompute="selective")
    sum(losses(whole, make_batch(), None)).backward()
    split.pipeline().step(microbatches(make_batch(), split.mesh))
    assert_exact(pc.full_grads(split), pc.full_grads(whole))


def test_a_compiled_block_gives_the_same_gradients():
    eager, compiled = (build(replace(EVERY_OPTION, layers=1)) for _ in range(2))
    compiled.layers["0"].compile(backend="aot_eager", fullgraph=True)
    for model in (eager, compiled):
        sum(losses(model, make_batch(), None)).backward()
    assert_exact(pc.full_grads(compiled), pc.full_grads(eager))


def test_bad_configs_are_named():
    for call, message in [
        (lambda: replace(EXPERTS, top_k=4), "top_k=4 is more"),
        (lambda: replace(EXPERTS, layer_ids=()), "one or more indices"),
        (lambda: replace(LLAMA, moe=replace(EXPERTS, layer_ids=[2])), "layers are 0 to 1"),
        (lambda: replace(EXPERTS, expert_groups=3), "Use 2 to 3"),
        (lambda: replace(EXPERTS, shared_gate=True), "Set shared_ffn_hidden"),
        (lambda: replace(EXPERTS, swiglu_alpha="1.7"), "alpha must be"),
        (lambda: replace(LLAMA, moe=8), "must be a models.MoEConfig"),
        (lambda: models.build({"model_type": "mixtral", **SMALL, "router_jitter_noise": 0.1}), "jitter"),
    ]:
        with pytest.raises(pc.ConfigError, match=message):
            call()


SMALL = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
SMALL |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}


def save_small(folder, kind, settings, group):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    if group.rank == 0:
        theirs.save_pretrained(folder)
    gather_values(None, group)
    return theirs


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mixtral", {}),
        ("gpt_oss", {"num_local_experts": 5, "router_aux_loss_coef": 0.9, "output_router_logits": True}),
        ("qwen2_moe", {"num_experts": 5, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}),
    ],
)
def test_the_balance_loss_of_one_sequence_is_that_of_transformers(tmp_path, kind, sizes):
    theirs = save_small(tmp_path, kind, {"num_hidden_layers": 1, **sizes}, pc.Group())
    ids = make_batch()["input_ids"][:1]
    expected = theirs(ids, output_router_logits=True).aux_loss * theirs.router_aux_loss_coef
    assert_relative(models.from_pretrained(tmp_path)(ids).aux_loss_sum / ids.numel(), expected, 1e-5)


@pytest.mark.filterwarnings("error:The export leaves out")
def test_gpt_oss_has_a_balance_loss_only_where_transformers_adds_one(tmp_path):
    save_small(tmp_path, "gpt_oss", {"num_local_experts": 5, "router_aux_loss_coef": 0.9}, pc.Group())
    published = models.from_pretrained(tmp_path)
    assert published.config.moe.balance_loss == 0
    balanced = models.from_pretrained(tmp_path, moe=replace(published.config.moe, balance_loss=0.25))
    for model, flag in ((balanced, True), (published, False)):
        models.save_pretrained(model, tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["output_router_logits"] is flag
        assert models.from_pretrained(tmp_path).config.moe == model.config.moe


@pytest.mark.filterwarnings("error:.*not loaded")
def test_glm_leaves_its_extra_layer_and_trains_with_no_balancing_as_in_transformers(tmp_path):
    theirs = their_model(CASES["glm4_moe"])
    theirs.save_pretrained(tmp_path)
    files = load_file(tmp_path / "model.safetensors")
    extra = ("eh_proj", "embed_tokens", "shared_head.head", "mlp.gate")
    save_file(
        files | {f"model.layers.2.{name}.weight": torch.ones(2) for name in extra},
        tmp_path / "model.safetensors",
    )
    model = models.from_pretrained(tmp_path).train()
    assert model(**make_batch()).aux_loss_sum == 0
    moe.update_biases(model, mesh=None)
    bias = pc.full_state_dict(model)["layers.1.mlp.router.bias"]
    assert torch.equal(bias, theirs.model.layers[1].mlp.gate.e_score_correction_bias)


def test_a_pretrained_model_can_switch_to_balancing_by_a_bias(tmp_path):
    theirs, ids = (
        save_small(tmp_path, "mixtral", {"num_local_experts": 3}, pc.Group()),
        make_batch()["input_ids"],
    )
    model = models.from_pretrained(tmp_path, moe=models.MoEConfig(num_experts=3, top_k=2, bias_rate=0.001))
    assert_relative(model(ids).logits, theirs(ids).logits, 1e-5)


def test_a_config_with_more_experts_than_the_files_is_refused_at_once(tmp_path):
    save_small(tmp_path, "mixtral", {"num_local_experts": 3}, pc.Group())
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_local_experts": 10**9}))
    with pytest.raises(pc.CheckpointError, match="too few for 1000000000 experts"):
        models.from_pretrained(tmp_path)
