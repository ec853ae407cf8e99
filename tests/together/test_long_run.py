"""A long run holds at its end what it held near its start."""

import gc

import numpy as np
import pytest
import torch

from parallel_core import data, metrics, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.resources import open_handles, resident_bytes, settled
from tests.harness.sampling import ALL

WARM_UP, STEPS = 50, 500 if ALL else 150
RUNS = {
    "tp": ({"tp": 2}, {"recompute": "selective", "overlap_gather": True, "overlap_scatter": True}),
    "pp": ({"pp": 2}, {"schedule": "zero_bubble_v"}),
    "cp-ep": ({"cp": 2, "ep": 2}, {}),
}


@pytest.fixture(autouse=True)
def _hide_earlier_objects():
    """Count only what this run makes."""
    gc.collect()
    gc.freeze()


def count():
    handles = open_handles()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return handles | {"tensors": len(tensors), "their bytes": sum(tensor.nbytes for tensor in tensors)}


def held():
    return settled(count), len(gc.get_objects()), resident_bytes()


@pytest.mark.world(2)
@pytest.mark.lenient  # The strict mode keeps every event.
@pytest.mark.deadline(240)
@pytest.mark.parametrize(("sizes", "options"), RUNS.values(), ids=RUNS)
def test_many_steps_leave_no_memory_or_handles_behind(make_mesh, shared_path, tmp_path, sizes, options):
    mesh = make_mesh(**sizes)
    with data.TokenWriter(tmp_path / "text", vocab_size=37) as writer:
        writer.add(np.arange(999) % 37)
    dataset = data.CausalLM(data.TokenFile(tmp_path / "text"), length=8)
    loader = data.Loader(dataset, group=mesh.dp, batch_size=1, microbatch_size=1, steps=WARM_UP + STEPS)
    experts = models.MoEConfig(num_experts=2, top_k=1) if "ep" in sizes else None
    config = models.DecoderConfig(
        vocab_size=37,
        hidden=8,
        layers=1,
        heads=2,
        ffn_hidden=8,
        tie_embeddings=True,
        hidden_dropout=0.1,
        moe=experts,
    )
    model = models.build(config, mesh=mesh, **options)
    pipeline = model.pipeline()
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, overlap_gather=True, fused=True)
    run, saver, marks = metrics.RunMetrics(mesh=mesh), ckpt.AsyncSaver(mesh=mesh), []

    for step, batch in enumerate(loader, 1):
        with run.train_step(samples=1, tokens=8):
            with optimizer.last_backward():
                pipeline.step(batch.microbatches, scale=1 / batch.num_targets)
            optimizer.step()
            optimizer.zero_grad()
        if step % 25 == 0:
            run.report()
            state = {"model": model, "optimizer": optimizer, "loader": loader, "run": run}
            saver.save(shared_path / f"step-{step}", state, keep=1)
        if step in (WARM_UP, WARM_UP + STEPS):
            saver.wait()
            optimizer.synchronize()
            marks.append(held())

    (exact, objects, resident), (exact_after, objects_after, resident_after) = marks
    after = gather_values(
        [exact, exact_after, objects_after - objects, resident_after - resident], mesh.world
    )
    for exact, exact_after, more_objects, more_bytes in after:
        assert exact_after == exact
        assert more_objects < STEPS / 2  # Less than one for each step.
        assert more_bytes < 4 << 20
