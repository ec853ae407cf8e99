"""Each script at its smallest size. Only megatron-core and Liger may be without a figure."""

import importlib

import pytest

OPTIONAL = ("megatron", "Liger")


@pytest.fixture
def run(command_line):
    def run_script(name):
        results = command_line("--quick")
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


def test_activation_memory(run):
    assert_measured(run("activation_memory")()["cases"], "bytes / (tokens × hidden)")


def test_kernel_speed(run):
    from benchmarks.kernel_cases import CASES

    _copy, optimizer, *cases = run("kernel_speed")()["cases"]
    assert_measured([optimizer], "ms", "share of copy", "over fastest peer")
    assert len(cases) == 2 * len(CASES)
    assert_measured(cases, "ms", "share of copy", "over fastest peer")


def test_generation(run):
    assert_measured(run("generation")()["cases"], "ms")


def test_data(run):
    cases = run("data")()["cases"]
    assert_measured([case for case in cases if "samples of" in case["title"]], "samples/s")


def test_linear_loss(run):
    assert_measured(run("linear_loss")()["cases"], "ms", "peak MB")


def test_llama_step(run):
    assert_measured(run("llama_step")()["cases"], "tokens/s", "TFLOP/s", "peak MB")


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
