"""The main example, on the route that a GPU takes: an H100's record, the stand-ins and Triton's interpreter."""

import re
import runpy
import sys

import pytest

import parallel_core as pc
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.cards import pretending
from tests.harness.compare import assert_relative
from tests.harness.launch import ROOT

STEPS, LAYERS = 2, 2


def finetune(monkeypatch, capsys, card, *arguments):
    """What it printed, its losses, each step's raw gradients, and the card."""
    grads, start, step = [], DistributedOptimizer.__init__, DistributedOptimizer.step

    def remembering(optimizer, model, *args, **options):
        start(optimizer, model, *args, **options)
        optimizer.step = lambda: grads.append(pc.full_grads(model)) or step(optimizer)

    with monkeypatch.context() as patch, pretending(card, triton=True) as operators:
        patch.setattr(DistributedOptimizer, "__init__", remembering)
        patch.syspath_prepend(ROOT / "examples")
        patch.setattr(
            sys,
            "argv",
            ["finetune", "--model=tiny", f"--steps={STEPS}", "--batch=2", "--length=24", *arguments],
        )
        runpy.run_path(str(ROOT / "examples/finetune.py"))
    printed = capsys.readouterr().out
    return printed, [float(loss) for loss in re.findall(r"loss (\S+)", printed)], grads, operators


@pytest.mark.filterwarnings("ignore:.pin_memory")
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.02), ("float32", 1e-4)])
def test_it_gives_the_losses_and_gradients_of_the_cpu_route(monkeypatch, capsys, tmp_path, dtype, tolerance):
    (tmp_path / "text").write_text("".join(f"{n % 7}\n" for n in range(400)))
    # Adam would turn the rounding of a 16-bit gradient into a whole step, so that run keeps its weights.
    shared = [f"--text={tmp_path / 'text'}", *([] if dtype else ["--lr=1e-12"])]
    _, expected_losses, expected, _ = finetune(monkeypatch, capsys, "cpu", *shared)
    printed, losses, grads, card = finetune(
        monkeypatch, capsys, "H100", *shared, *[f"--dtype={dtype}"] * bool(dtype)
    )
    assert f"in torch.{dtype or 'bfloat16'}" in printed
    assert len(re.findall(r"[\d,]+ tokens/s  MFU [\d.]+%", printed)) == STEPS
    assert losses == pytest.approx(expected_losses, rel=tolerance / 10, abs=1e-4)
    for ours, theirs in zip(grads, expected, strict=True):
        for name in theirs:
            assert_relative(ours[name], theirs[name], tolerance)
    assert {"_norm_backward", "_rotate", "_logits_gradient"} <= set(card.launches)
    if dtype is None:
        assert card.calls["flash backward"] == STEPS * LAYERS
        assert card.calls["fp32 accumulation"]
    else:  # Unpacked rows would be one call.
        assert card.calls["efficient backward"] > STEPS * LAYERS
