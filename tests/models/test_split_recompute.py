"""Recompute under the schedules that split backward."""

from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from parallel_core import pipeline_parallel as pp
from parallel_core.comm.values import gather_values
from tests.conftest import WORLD
from tests.harness.cards import pretending
from tests.harness.configs import LLAMA, T5
from tests.models.test_pipeline import assert_trains_as_plain_torch, build, microbatches

DEEP = replace(LLAMA, layers=8)


@pytest.mark.parametrize("schedule", ["zero_bubble", "zero_bubble_v"])
def test_full_recompute_frees_most_of_the_worst_ranks_activations(schedule):
    config = models.DecoderConfig(
        vocab_size=8192, hidden=1024, layers=32, heads=8, kv_heads=2, ffn_hidden=3584
    )
    job = {"world_size": 2, "pp": 2, "length": 1024, "microbatches": 3, "dtype": torch.bfloat16}

    def held(recompute, rank):
        return models.dry_run(
            config, schedule=schedule, recompute=recompute, rank=rank, **job
        ).activation_bytes

    with pretending("H100"):
        # With no recompute the worst rank holds at least what rank 0 does.
        assert max(held("full", 0), held("full", 1)) <= 0.35 * held("none", 0)


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("zero_bubble", {"recompute": "full"}),
        ("zero_bubble_v", {"recompute": "full"}),
        ("zero_bubble_v", {"recompute": "selective"}),
        ("v_half", {"recompute": "full", "stage_layers": [3, 0, 3, 2], "recompute_layers": [3, 0, 1, 2]}),
        # Only one rank recomputes, and both must arrive at one schedule.
        ("zero_bubble", {"recompute": "full", "recompute_layers": [0, 3]}),
    ],
)
def test_gradients_equal_plain_torch(make_mesh, schedule, options):
    mesh = make_mesh(pp=2)
    assert_trains_as_plain_torch(build(DEEP, mesh, schedule=schedule, **options), mesh, 5)


@pytest.mark.world(4)
@pytest.mark.parametrize(("tp", "schedule"), [(1, "zero_bubble"), (2, "zero_bubble_v")])
def test_with_more_stages_or_tensor_parallelism(make_mesh, tp, schedule):
    mesh = make_mesh(pp=WORLD // tp, tp=tp)
    assert_trains_as_plain_torch(build(DEEP, mesh, schedule=schedule, recompute="full"), mesh, 5)


@pytest.mark.world(2)
def test_the_step_is_the_simulated_one_and_follows_a_change_of_mode(make_mesh):
    model = build(replace(LLAMA, layers=16), make_mesh(pp=2), schedule="zero_bubble", stage_layers=[8, 8])
    pipeline, orders = model.pipeline(), []
    for mode, peak in (("none", 2), ("full", 1 / 16 + 3 / 8)):
        for layer in model.layers.values():
            layer.recompute = mode
        with pipeline.record() as recording:
            pipeline.step(microbatches(4))
        run = pipeline.simulate(4)
        orders.append([[name for name, kind, *_ in row if kind in "FIW"] for row in recording._rows])
        assert orders[-1] == [[str(span.action) for span in row] for row in run.timeline]
        assert run.peak_activations == peak
    assert orders[0] != orders[1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("written", [False, True])
def test_only_a_stages_first_layers_defer_unless_the_schedule_is_written_out(written, compiled):
    schedule = pp.Schedule(["0F0 0I0 0W0"]) if written else "zero_bubble"
    model, ready = build(replace(LLAMA, layers=3), schedule=schedule, recompute="full"), []
    for layer in model.layers.values() if compiled else ():
        layer.compile(backend="aot_eager", fullgraph=True)
    model.embedding.weight.register_hook(
        lambda _: ready.extend(layer.mlp.down.weight.grad is not None for layer in model.layers.values())
    )
    assert_trains_as_plain_torch(model, model.mesh, 1)
    assert ready == [False, not written, not written]


@pytest.mark.world(2)
def test_recompute_layers_counts_from_the_start_of_each_stage(make_mesh):
    mesh = make_mesh(pp=2)
    options = {"recompute": "full", "schedule": "interleaved", "stage_layers": [3, 1, 2, 2]}
    model = build(DEEP, mesh, recompute_layers=[2, 0, 1, 2], **options)
    mine = [int(index) for index, layer in model.layers.items() if layer.recompute == "full"]
    assert gather_values(mine, mesh.pp) == [[0, 1, 4], [6, 7]]


def test_recompute_layers_runs_on_through_an_encoder_into_its_decoder():
    config, options = replace(T5, layers=2, decoder_layers=2), {"schedule": "gpipe", "chunks": 2}
    model = build(config, recompute="selective", stage_layers=[1, 3], recompute_layers=[0, 2], **options)
    modes = [layer.recompute for layer in (*model.encoder.values(), *model.decoder.values())]
    assert modes == ["none", "selective", "selective", "none"]


@pytest.mark.parametrize("counts", [[1], [5, 0], [1, -1], [1, 1.0], "11", 1.5])
def test_counts_that_do_not_fit_the_stages_are_refused(counts):
    with pytest.raises(pc.ConfigError, match="for each stage"):
        build(DEEP, schedule="interleaved", stage_layers=[4, 4], recompute="full", recompute_layers=counts)
