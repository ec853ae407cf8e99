import math
import os

import pytest
import torch

from parallel_core import testing
from parallel_kernels import hardware
from tests.harness import cuda_operators
from tests.harness.cards import pretending

SHARED = {"flash_attention", "efficient_attention", "offload"}
FP8 = {"fp8", "fp8_rowwise"}
ROUTES = {
    "H100": SHARED
    | {"triton", "cudnn_attention", "fp32_accumulation", "grouped_matmul", "fp8_blockwise"}
    | FP8,
    "A100": SHARED | {"fp32_accumulation", "cuda_graphs"},
    "MI300": SHARED | FP8,
    "cpu": {"cpu_attention"},
}


@pytest.mark.parametrize("name", ROUTES)
def test_every_route_that_a_card_selects_is_run_and_shown(name, capsys):
    state = torch.get_rng_state()
    with pretending(name, triton=name == "H100") as card:
        rows = testing.check_device()
    assert {row.route for row in rows} == ROUTES[name]
    assert capsys.readouterr().out.count(" ok\n") == len(rows)
    assert torch.equal(torch.get_rng_state(), state)
    if name == "H100":
        flash = sum(row.route == "flash_attention" for row in rows)
        assert (card.calls["cudnn backward"], card.calls["efficient backward"]) == (2, 14)
        assert card.calls["flash backward"] == flash  # Prefixes take two calls, and decoding has no backward.
        assert set(hardware.OPTIONAL_ROUTES) - ROUTES[name] - ROUTES["A100"] == {"cpu_attention", "fla"}


@pytest.mark.world(1, 2)
def test_a_failure_on_one_rank_names_the_route_and_its_switch_on_all(mesh, monkeypatch):
    def forgetful(self, *args, **options):
        return [0.9 * x for x in backward(self, *args, **options)]

    def crashing(self, *args, **options):
        raise RuntimeError("no kernel image")

    backward, last = cuda_operators.Operators.cudnn_backward, mesh.world.size - 1
    if mesh.world.rank == last:
        monkeypatch.setattr(cuda_operators.Operators, "cudnn_backward", forgetful)
        monkeypatch.setattr(cuda_operators.Operators, "addmm_in_fp32", crashing)
    with pretending("H100"), pytest.raises(AssertionError) as caught:
        testing.check_device(mesh)
    wrong, _, crashed = str(caught.value).splitlines()
    assert wrong.startswith(f"cudnn_attention (rows of 512) on rank {last} is off by 0.1")
    assert wrong.endswith("set PARALLEL_KERNELS_DISABLE=cudnn_attention.")
    assert "fp32_accumulation" in crashed
    assert "no kernel image" in crashed
    monkeypatch.setenv("PARALLEL_KERNELS_DISABLE", "cudnn_attention, fp32_accumulation")
    with pretending("H100"):
        routes = {row.route for row in testing.check_device(mesh)}
    assert routes.isdisjoint({"cudnn_attention", "fp32_accumulation"})
    assert ("collectives" in routes) == bool(last)


@pytest.mark.parametrize(
    "kept",
    [
        lambda scores, p, *_: (torch.rand_like(scores) >= p) / (1 - p),
        lambda scores, p, *_: 1.0,
        lambda scores, p, _, index, kept=cuda_operators._kept: kept(scores, p, (0, 0), index),
    ],
    ids=["another mask in backward", "drops nothing", "ignores the seed"],
)
def test_broken_dropout_is_found(monkeypatch, kept):
    monkeypatch.setattr(cuda_operators, "_kept", kept)
    with (
        pretending("A100"),
        pytest.raises(AssertionError, match=r"(?s)flash_attention \(dropout\).*efficient_att"),
    ):
        testing.check_device()


def test_a_log_sum_exp_in_another_base_is_found_though_both_directions_agree(monkeypatch):
    forward, backward = cuda_operators.Operators._batched_forward, cuda_operators.Operators._batched_backward

    def in_bits(*args):
        out, lse = forward(*args)
        return out, lse / math.log(2)

    monkeypatch.setattr(cuda_operators.Operators, "_batched_forward", in_bits)
    monkeypatch.setattr(
        cuda_operators.Operators,
        "_batched_backward",
        lambda *args: backward(*args[:6], args[6] * math.log(2), *args[7:]),
    )
    with pretending("H100"), pytest.raises(AssertionError, match=r"(?s)cudnn_attention.*efficient_attention"):
        testing.check_device()


@pytest.mark.gpu
@pytest.mark.world(1, 2)
@pytest.mark.deadline(240)
def test_the_real_card_passes(make_mesh):
    rows = testing.check_device(make_mesh(tp=int(os.environ.get("WORLD_SIZE", "1")), device="cuda"))
    assert "efficient_attention" in {row.route for row in rows}
