"""The held-out loss is that of one process, however the batches are divided."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import data, models
from tests.conftest import WORLD
from tests.harness.configs import BERT, LLAMA, T5

DENSE = replace(LLAMA, init_std=0.3, hidden_dropout=0.5)
SPARSE = replace(DENSE, moe=models.MoEConfig(num_experts=3, top_k=2, balance_loss=0.5))
ROWS = torch.arange(1, 31).split([4, 9, 2, 8, 7])
SAMPLES = [{"input_ids": row, "targets": (row + 1).where(row % 3 > 0, -100), "text": "a"} for row in ROWS]


def as_row(sample):
    return {key: sample[key][None] for key in ("input_ids", "targets")}


@pytest.mark.parametrize(
    ("config", "axis"),
    [
        pytest.param(SPARSE, "ep", marks=pytest.mark.world(1, 2)),
        *(pytest.param(DENSE, axis, marks=pytest.mark.world(2)) for axis in ("tp", "cp", "pp")),
    ],
)
def test_the_loss_is_the_mean_over_all_targets(make_mesh, config, axis):
    mesh = make_mesh(**{axis: WORLD})
    alone, model = (models.build(config, mesh=each, dtype=torch.float64) for each in (None, mesh))
    logits = torch.cat([alone.eval()(row[None]).logits[0] for row in ROWS])
    expected = F.cross_entropy(logits, torch.cat([sample["targets"] for sample in SAMPLES])).item()
    rows = [as_row(sample) for sample in SAMPLES]
    for batches in (
        data.Loader(SAMPLES, group=mesh.dp, batch_size=3, max_tokens=10, shuffle=False),
        iter(rows[mesh.dp.rank :: mesh.dp.size]),
        [] if mesh.dp.rank else rows,
    ):
        assert models.validation_loss(model, batches) == pytest.approx(expected, rel=1e-12)
    assert all(part.training for part in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.world(2)
@pytest.mark.parametrize("config", [BERT, T5], ids=["bert", "t5"])
def test_an_encoder_on_a_rank_with_no_batch(make_mesh, config):
    mesh, row = make_mesh(), as_row(SAMPLES[1])
    row |= {"decoder_input_ids": row["input_ids"]} if config is T5 else {}
    model = models.build(config, mesh=mesh, dtype=torch.float64)
    expected = models.build(config, dtype=torch.float64)(**row).loss_sum.item() / 6
    assert models.validation_loss(model.pipeline(), [row] * mesh.dp.rank) == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.world(2)
def test_bad_batches_on_one_rank_raise_on_all(mesh):
    model, row = models.build(DENSE, mesh=mesh), as_row(SAMPLES[0])
    for first, second, message in [
        ([row], [{"input_ids": row["input_ids"]}], "tensor of targets"),
        ([row], row, "Wrap it in a list"),
        ([row], [], "the same batches"),
        ([], [], "no mean"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            models.validation_loss(model, second if mesh.tp.rank else first)
