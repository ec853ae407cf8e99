"""Each script at its smallest size. Only megatron-core, torchtitan and Liger may be without a figure."""

import importlib

import pytest
import torch

from tests.harness.sampling import ALL

OPTIONAL = ("megatron", "torchtitan", "Liger")


@pytest.fixture
def run(command_line):
    def run_script(name, *options):
        results = command_line("--quick", *options)
        importlib.import_module(f"benchmarks.{name}").main()
        return results

    return run_script


def assert_measured(cases, *columns):
    assert cases
    for case in cases:
        for row in case["rows"]:
            if not any(name in row["contender"] for name in OPTIONAL):
                assert all(row.get(column) for column in columns), f"{case['title']}: {row}"


@pytest.mark.world(2)
@pytest.mark.lenient
def test_tensor_parallel(run, mesh):
    results = run("tensor_parallel")
    if mesh.world.rank == 0:
        assert [case["title"][:3] for case in results()["cases"]] == ["MLP", "GPT"]
        assert_measured(results()["cases"], "ms")


@pytest.mark.world(2)
@pytest.mark.lenient
def test_checkpoint(run, mesh):
    results = run("checkpoint")
    if mesh.world.rank == 0:
        assert_measured(results()["cases"][:4], "ms")


@pytest.mark.world(2)
@pytest.mark.lenient
def test_checks(run, mesh):
    results = run("checks")
    if mesh.world.rank == 0:
        assert_measured(results()["cases"], "%")


@pytest.mark.world(2)
@pytest.mark.lenient
def test_full_sharding(run, mesh):
    results = run("full_sharding")
    if mesh.world.rank == 0:
        assert_measured(results()["cases"], "ms")


@pytest.mark.world(2)
@pytest.mark.lenient
def test_handoff(run, mesh):
    results = run("handoff")
    if mesh.world.rank == 0:
        assert_measured(results()["cases"][:1], "ms")


def test_activation_memory(run):
    assert_measured(run("activation_memory")()["cases"], "bytes / (tokens × hidden)")


def test_kernel_speed(run):
    from benchmarks.kernel_cases import CASES

    _copy, optimizer, *cases = run("kernel_speed")()["cases"]
    assert_measured([optimizer], "ms", "share of copy", "over fastest peer")
    assert len(cases) == 2 * len(CASES)
    assert_measured(cases, "ms", "share of copy", "over fastest peer")


def test_generation(run):
    *tokens, whole = run("generation")()["cases"]
    assert_measured(tokens, "ms", "tokens/s", "peak MB")
    assert_measured([whole], "ms")


def test_data(run):
    cases = run("data")()["cases"]
    assert_measured([case for case in cases if "samples of" in case["title"]], "samples/s")


def test_linear_loss(run):
    assert_measured(run("linear_loss")()["cases"], "ms", "peak MB")


def test_delta_net(run):
    assert_measured(run("delta_net")()["cases"], "ms", "peak MB")


def test_step_traffic(run):
    assert_measured(run("step_traffic")()["cases"], "MB")


def test_family_step(run):
    cases = run("family_step", "--peers=eager")()["cases"]
    assert len(cases) == 3
    for row in (row for case in cases for row in case["rows"]):
        assert row.get("tokens/s") or "compiled" in row["contender"], row


def test_llama_step(run):
    cases = run("llama_step", "--peak-tflops=1", *([] if ALL else ["--only=packed"]))()["cases"]
    assert len(cases) == (2 if ALL else 1)
    assert_measured(cases, "tokens/s", "MFU", "peak MB")
    for row in (row for case in cases for row in case["rows"]):  # A peer that can run here does.
        too_new = row["contender"] == "torchtitan" and torch.__version__ < "2.13"
        assert row.get("ms") or too_new or row["note"].startswith(("not installed", "needs a GPU")), row


@pytest.mark.world(2)
@pytest.mark.lenient
def test_pipeline(run, mesh):
    results = run("pipeline")
    if mesh.world.rank == 0:
        steps, *planning = results()["cases"]
        assert_measured([steps], "ms")
        assert_measured(planning, "s")


def test_moe(run):
    cases = run("moe")()["cases"]
    assert len(cases) == 4
    assert_measured(cases, "ms", "over fastest peer")


def test_moe_step(run):
    layer, steps = run("moe_step", "--peers=eager")()["cases"]
    assert_measured([layer], "TFLOP/s")
    measured = [row["contender"] for row in steps["rows"] if row.get("tokens/s")]
    assert measured == ["parallel-core", "transformers, eager"]


def test_host_time(run):
    assert_measured(run("host_time")()["cases"], "ms")
