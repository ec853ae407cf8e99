"""Norm orders, gains of 1 + w, multipliers, capped logits and multi-token prediction, against plain torch."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import comm, models, testing, transformer
from parallel_core import tensor_parallel as tp
from tests.harness import reference
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact, assert_local_grads, randomize, saved_bytes
from tests.harness.reference import under

PLAIN = models.DecoderConfig(vocab_size=31, hidden=12, layers=3, heads=2, ffn_hidden=11, init_std=0.2)
SCALED = replace(
    PLAIN,
    norm_gain="one_plus_weight",
    qk_norm=True,
    layer_specs=[models.LayerSpec(norm_order=order) for order in ("output", "pre", "sandwich")],
    **{"embedding_scale": 3.5, "residual_scale": 0.6, "logit_scale": 0.7, "logit_softcap": 1.5},
)
FURTHER = replace(SCALED, mtp_layers=2, mtp_loss=0.4)
BOUNDS = [0, 6, 7, 9, 13, 21]
IDS, TARGETS = torch.randint(31, (2, 1, 21), generator=torch.Generator().manual_seed(0))
TARGETS[0, [0, 3, 4, 15]] = -100
BATCH = {"input_ids": IDS, "targets": TARGETS, "cu_seqlens": BOUNDS}


def plain_block(weights, config, order, x):
    def branch(name, function, x):
        out = function(x if order == "output" else reference.norm(weights, f"{name}_norm", x, 1e-6))
        out = out if order == "pre" else reference.norm(weights, f"{name}_output_norm", out, 1e-6)
        return x + config.residual_scale * out

    x = branch(
        "attention", lambda x: reference.attention(under(weights, "attention."), x, heads=2, theta=1e4), x
    )
    return branch("mlp", lambda x: reference.mlp(under(weights, "mlp."), x, "silu"), x)


def plain_logits(weights, config, ids):
    """For one document: the model's logits, and then each depth's, which are one position shorter each time."""
    weights = {name: 1 + w if name.endswith("norm.weight") else w for name, w in weights.items()}
    x = embedded = weights["embedding.weight"][ids] * config.embedding_scale
    for index in range(config.layers):
        x = plain_block(under(weights, f"layers.{index}."), config, config.layer(index).norm_order, x)
    states = [reference.norm(weights, "norm", x, 1e-6)]
    for depth in range(min(config.mtp_layers, ids.shape[1] - 1)):
        own = under(weights, f"mtp.{depth}.")
        ahead = reference.norm(own, "embedding_norm", embedded[:, depth + 1 :], 1e-6)
        both = torch.cat([ahead, reference.norm(own, "hidden_norm", states[-1][:, :-1], 1e-6)], -1)
        x = plain_block(under(own, "block."), config, "sandwich", reference.linear(own, "projection", both))
        states.append(reference.norm(own, "norm", x, 1e-6))
    head, cap = weights.get("head.weight", weights["embedding.weight"]), config.logit_softcap
    return [cap * torch.tanh(x @ head.T * config.logit_scale / cap) for x in states]


def plain_losses(weights, config):
    """The summed cross entropy of the model and of each depth, with every document run alone."""
    sums = [0] * (1 + config.mtp_layers)
    for start, stop in pairwise(BOUNDS):
        for depth, logits in enumerate(plain_logits(weights, config, IDS[:, start:stop])):
            sums[depth] += F.cross_entropy(logits[0], TARGETS[0, start + depth : stop], reduction="sum")
    return torch.stack(sums)


def check_a_step(config, mesh, **options):
    model = models.build(config, mesh=mesh, dtype=torch.float64, **options)
    weights = randomize(model)
    result, sums = model.pipeline().step([BATCH, BATCH]), 2 * plain_losses(weights, config)
    (sums[0] + config.mtp_loss * sums[1:].mean()).backward()
    found = torch.cat([result.metrics["loss_sum"][None], result.metrics["mtp_loss_sums"], result.loss[None]])
    for tensor in [found, *(parameter.grad for parameter in model.parameters())] if mesh.cp.size > 1 else ():
        torch.distributed.all_reduce(tensor)
    assert_exact(found.double(), torch.cat([sums, sums[:1] + config.mtp_loss * sums[1:].mean()]).detach())
    assert_local_grads(model, weights)


@pytest.mark.parametrize(("recompute", "tied"), [("none", False), ("selective", True), ("full", False)])
def test_losses_and_gradients_are_those_of_plain_torch(mesh, recompute, tied):
    check_a_step(replace(FURTHER, tie_embeddings=tied), mesh, recompute=recompute)


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("axis", "options"),
    [
        ("tp", {"recompute": "selective"}),
        ("tp", {"sequence_parallel": False}),
        ("cp", {"recompute": "full"}),
        ("pp", {"schedule": "zero_bubble", "recompute": "full"}),
    ],
)
def test_they_are_at_every_layout(make_mesh, axis, options):
    check_a_step(FURTHER, make_mesh(**{axis: 2}), **options)


@pytest.mark.world(2)
def test_further_tokens_through_experts_with_dropout_match_one_process(make_mesh):
    config = replace(FURTHER, moe=models.MoEConfig(num_experts=3, top_k=2), hidden_dropout=0.2)
    testing.assert_matches_single_process(
        lambda mesh: models.build(config, mesh=mesh, dtype=torch.float64),
        BATCH | {"sample_ids": torch.tensor([5])},
        mesh=make_mesh(tp=2, ep=2),
        run=lambda model, batch, _: model(**batch).aux_loss_sum,
    )


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("hooked", [False, True])
def test_logits_log_probs_and_generation_are_scaled_and_capped(mesh, hooked):
    model = models.build(FURTHER, mesh=mesh, dtype=torch.float64)
    weights = randomize(model)
    if hooked:  # The loss then takes the head's own logits.
        model.head.register_forward_hook(lambda *_: None)
    made = models.generate(model, IDS[:, :4], max_new_tokens=3, log_probs=True)
    ids, targets = made.sequences[:, :-1], made.sequences[:, 1:]
    logits = plain_logits(weights, FURTHER, ids)[0]
    expected = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    assert_exact(model(ids).logits, logits)
    assert_exact(model(ids, targets=targets, log_probs=True).log_probs, expected)
    assert_exact(made.log_probs[:, 4:], expected[:, 3:])


def test_a_gain_of_one_plus_w_starts_at_one_and_keeps_the_digits_of_w():
    norm = tp.SequenceParallelRMSNorm(64, group=None, gain="one_plus_weight", dtype=torch.bfloat16)
    assert not norm.weight.any()
    norm.weight.data.fill_(2**-9)  # In bf16, 1 + w would be 1.
    x = torch.randn(3, 64)
    torch.testing.assert_close(norm(x), F.rms_norm(x, (64,), eps=1e-5) * (1 + 2**-9))


def test_the_embeddings_factor_is_rounded_to_their_type():
    model, seen = models.build(replace(PLAIN, embedding_scale=3072**0.5), dtype=torch.bfloat16), []
    model.layers["0"].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(IDS)
    assert torch.equal(seen[0], model.embedding(IDS[0]) * 55.5)


def test_a_gain_and_a_cap_cost_no_launch_and_further_tokens_no_host_sync():
    pytest.importorskip("triton")
    launches, small = [], replace(PLAIN, layers=1)
    for config in (small, replace(small, norm_gain="one_plus_weight", logit_scale=0.5, logit_softcap=3.0)):
        with pretending("H100", triton=True) as card:
            models.build(config)(**BATCH).loss_sum.backward()
        launches.append(card.launches)
    assert launches[0] == launches[1]
    assert {"_norm_backward", "_logits_gradient"} <= {*launches[1]}
    with pretending("H100"):
        model = models.build(FURTHER, device="meta", dtype=torch.bfloat16)
        ids, targets = IDS.to("meta"), TARGETS.to("meta")
        with comm.count_host_syncs() as syncs:
            model(ids, targets=targets, cu_seqlens=BOUNDS).aux_loss_sum.backward()
    assert not syncs


def test_selective_recompute_drops_the_outputs_of_a_sandwichs_inner_norms():
    def kept(order, recompute):
        model = models.build(
            replace(PLAIN, layer_specs=[models.LayerSpec(norm_order=order)]), recompute=recompute
        )
        with saved_bytes(model) as saved:
            model(**BATCH)
        return sum(saved.values())

    pre, sandwich = (kept(order, "none") - kept(order, "selective") for order in ("pre", "sandwich"))
    assert sandwich == pre > 0


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_a_shift_stops_at_the_end_of_a_row_and_at_padding(layout):
    ids, mask = torch.arange(8).view(2, 4), torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]])
    turn = torch.t if layout == "sbhd" else torch.clone
    found = transformer.shift_tokens(
        turn(ids), turn(ids + 10), transformer.Sequences(layout, padding_mask=mask)
    )
    assert turn(found[0]).tolist() == [[1, 2, 2, 3], [4, 6, 7, 7]]
    assert turn(found[1]).tolist() == [[11, 12, -100, -100], [-100, 16, 17, -100]]


def test_further_tokens_change_nothing_but_the_auxiliary_loss():
    without, model = (models.build(config, dtype=torch.float64) for config in (SCALED, FURTHER))
    by_bounds = model(**BATCH)
    assert torch.equal(by_bounds.loss_sum, without(**BATCH).loss_sum)
    positions = torch.cat([torch.arange(stop - start) for start, stop in pairwise(BOUNDS)])
    assert_exact(
        model(IDS, targets=TARGETS, position_ids=positions[None]).aux_loss_sum, by_bounds.aux_loss_sum
    )
    model.mtp["0"].register_forward_hook(lambda *_: pytest.fail("It ran with no targets."))
    assert torch.equal(model(IDS).logits, without(IDS).logits)
    assert model.flops(1, 8) > without.flops(1, 8)


def test_a_pretrained_model_gains_fresh_predictors_which_an_export_leaves_out(tmp_path):
    config = replace(PLAIN, mtp_layers=1)
    trained = models.build(config, seed=1)
    with pytest.warns(match="mtp_layers=1"):
        models.save_pretrained(trained, tmp_path)
    assert models.from_pretrained(tmp_path).config.mtp_layers == 0
    fresh = {
        name: w for name, w in pc.full_state_dict(models.build(config, seed=2)).items() if "mtp." in name
    }
    loaded = models.from_pretrained(tmp_path, mtp_layers=1, seed=2)
    assert_exact(pc.full_state_dict(loaded), pc.full_state_dict(trained) | fresh)


def test_bad_options_are_refused():
    for change in ({"logit_softcap": 0}, {"embedding_scale": -1.0}, {"mtp_layers": -1}, {"norm_gain": "1+w"}):
        with pytest.raises(pc.ConfigError, match=next(iter(change))):
            replace(PLAIN, **change)
    with pytest.raises(pc.ConfigError, match="norm='rms'"):
        models.build(replace(SCALED, norm="layer"))
    with pytest.raises(pc.ConfigError, match="softcap"):
        tp.cross_entropy(torch.zeros(1, 2), torch.tensor([0]), vocab_size=2, group=None, softcap=0.0)
    with pytest.raises(pc.InputError, match="prefix_lengths"):
        models.build(FURTHER)(IDS, targets=TARGETS, prefix_lengths=torch.tensor([3]))


def test_a_layers_rotary_is_a_dict_or_none():
    sizes = {"vocab_size": 5, "hidden": 4, "layers": 1, "heads": 2, "ffn_hidden": 4}
    spec = models.LayerSpec(mixer_options={"rotary": False})
    with pytest.raises(pc.ConfigError, match=r"rotary=False.*None for a layer"):
        models.build(models.DecoderConfig(**sizes, layer_specs=[spec]))
