"""The optimizer's step on a GPU's route: its bytes, launches and host syncs, and its capture in a CUDA graph."""

import contextlib
import copy
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils._pytree import tree_leaves

import parallel_core as pc
from parallel_core import comm, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import (
    DistributedOptimizer,
    DynamicLossScale,
    Muon,
    clip_grad_norm_,
    grad_norm,
)
from parallel_core.models.planning.peers import RankThreads, fake_mesh
from tests.data_parallel.training import ADAM, assert_same_weights, mlp, pair, rows, train
from tests.harness import cards
from tests.harness.cards import pretending
from tests.harness.graphs import Graph

pytest.importorskip("triton")

from benchmarks.kernel_traffic import bytes_moved
from benchmarks.step_traffic import LLAMA_1B, counting


def step_costs(make_model, kind=AdamW, **options):
    """The second step of a model on the meta device, where a read of any value would raise."""
    with fake_mesh(np.zeros((1, 1, 1, 1), dtype=int), 1, 1, 0, RankThreads(), node_size=1) as mesh:
        model = make_model(mesh)
        optimizer = DistributedOptimizer(model, kind, mesh=mesh, max_grad_norm=1.0, **options)
        for _ in range(2):
            for view in optimizer._trained.reducer.views:
                view.claim()
            optimizer.param_groups[0]["lr"] /= 2
            with counting() as traffic, comm.count_host_syncs() as syncs:
                optimizer.step()
                optimizer.zero_grad()
        assert not syncs
        buckets = len(optimizer._trained.buckets)
        optimizer.close()
    return traffic, sum(p.numel() for p in model.parameters()), buckets


def test_a_llama_step_touches_each_buffer_once_and_reads_the_gradients_once_more():
    config = replace(LLAMA_1B, layers=2)
    traffic, size, buckets = step_costs(lambda mesh: models.build(config, mesh=mesh, dtype=torch.bfloat16))
    assert traffic.launches["triton _adam_step"] == buckets == 7
    # The counter takes each buffer of a kernel once. The next test counts the loads and stores themselves.
    assert traffic.moved.pop("triton _adam_step") / size == pytest.approx(18, abs=1e-3)
    assert traffic.moved.pop("_foreach_norm") / size == pytest.approx(4, abs=1e-3)
    assert traffic.moved.total() < 1e-4 * size


@pytest.mark.parametrize(
    ("kind", "options", "expected"), [(AdamW, {}, 32), (SGD, {"momentum": 0.9}, 24), (SGD, {}, 16)]
)
def test_the_pass_loads_and_stores_each_byte_once(kind, options, expected):
    model = nn.ParameterList(torch.ones(size, dtype=torch.bfloat16) for size in (30_000, 100, 5000, 16))
    optimizer = DistributedOptimizer(model, kind, mesh=None, **options)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    with pretending("H100", triton=True):
        _, moved = bytes_moved(optimizer.step, width=-1)
    # The rest is padding, and each tile's coefficients. With the norm's 4 bytes, AdamW stays below 37.
    assert expected <= moved / sum(p.numel() for p in model) <= expected + 0.1


def test_launches_follow_the_buckets_and_not_the_parameters_or_groups():
    def launches(parameters, buckets):
        size = 2**16 // parameters
        model = nn.ParameterList(
            torch.empty(size, dtype=torch.bfloat16, device="meta") for _ in range(parameters)
        )
        groups = [{"params": [p], "lr": 1 / (1 + index)} for index, p in enumerate(model)]
        traffic, *_ = step_costs(lambda _: model, param_groups=groups, bucket_bytes=4 * 2**16 // buckets)
        return traffic.launches.total()

    assert launches(4, 2) == launches(64, 2) == launches(64, 8) - 6 <= 60


def test_no_gradient_is_cleared_and_the_padding_stays_zero():
    layers = (
        tp.ColumnParallelLinear(5, 7, group=None),
        nn.LayerNorm(7),
        tp.RowParallelLinear(7, 3, group=None),
    )
    model = nn.Sequential(*layers).bfloat16()
    optimizer = DistributedOptimizer(model, AdamW, mesh=None, max_grad_norm=0.1)
    (bucket,), graph = optimizer._trained.buckets, Graph()
    for step in range(3):
        for view in bucket.views:
            view.grad.fill_(torch.nan)
        with graph:
            model(rows(step, dtype=torch.bfloat16)).square().sum().backward()
            norm = torch.cat([view.grad.flatten() for view in bucket.views]).norm()
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-6)
    written = [(func.__name__, args[0]) for func, args, *_ in graph.calls if func._schema.is_mutable]
    names = [name for name, x in written if x.untyped_storage() is bucket.grads.untyped_storage()]
    assert names == ["copy_.default"] * 3 * len(bucket.views)
    for view in bucket.views:
        view.grad.zero_(), view.values.zero_()
    assert not bucket.grads.any()
    assert not bucket.values.any()


def test_a_skip_is_reported_once_the_device_gets_there_or_someone_asks(monkeypatch):
    def overflow():
        (model(rows(0)).sum() * torch.inf).backward()
        ours.step()

    (model, ours, _, _), device = pair(None), SimpleNamespace(done=False)
    monkeypatch.setattr(cards.Event, "query", lambda _: device.done)
    with pretending("H100"):
        with comm.count_host_syncs() as syncs:
            overflow()
            device.done = True
            with pytest.warns(RuntimeWarning, match="step was skipped"):
                train(model, ours, None, [0])
            device.done = False
            overflow(), overflow()
        assert not syncs
        with pytest.warns(RuntimeWarning, match="step was skipped"):
            assert (ours.step_skipped, ours.skipped_steps) == (True, 3)


def test_a_dynamic_scale_costs_one_host_sync():
    model, ours, _, _ = pair(None, loss_scale=DynamicLossScale())
    with comm.count_host_syncs() as syncs:
        train(model, ours, None, range(3))
    assert len(syncs) == 3


@pytest.fixture
def capture(monkeypatch):
    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch, comm.count_host_syncs() as syncs:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            (graph := Graph()).capture_begin()
            try:
                yield graph
            finally:
                graph.capture_end()
        assert not syncs

    return capturing


def replay_beside_torch(kind, settings, dtype, device, record):
    """`record(step)` runs one step, and returns a graph of another. A scheduler and an overflow come between."""
    model, twin = mlp(dtype).to(device), mlp(dtype).double()
    lr = torch.tensor(0.01, dtype=torch.float64, device=device)
    ours = DistributedOptimizer(
        model, kind, mesh=pc.Mesh.single(device), max_grad_norm=0.5, **settings | {"lr": lr}
    )
    plain, x = kind(twin.parameters(), **settings | {"lr": 0.01}), rows(0, dtype=dtype).to(device)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, plain)]

    def step():
        model(x).square().sum().backward()
        ours.step()
        ours.zero_grad()

    def follow():
        twin(x.cpu().double()).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5).item()
        plain.step()
        plain.zero_grad()
        assert ours.grad_norm == pytest.approx(norm, rel=1e-4)
        for scheduler in schedulers:
            scheduler.step()

    step()
    follow()
    for optimizer in (ours, plain):
        optimizer.param_groups[0]["weight_decay"] = 0.3  # The device has not been told yet.
    graph = record(step)
    follow()
    for index in range(1, 4):
        x.fill_(torch.nan)
        graph.replay()
        with pytest.warns(RuntimeWarning, match="step was skipped"):
            assert (ours.step_skipped, ours.skipped_steps) == (True, index)
        x.copy_(rows(index))
        step() if index == 2 else graph.replay()
        follow()
    return model, twin


RULES = [(AdamW, ADAM), (SGD, {"momentum": 0.9})]


@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_a_recorded_step_follows_new_data_and_a_scheduler(capture, kind, settings):
    def record(step):
        with capture() as graph:
            step()
        graph.replay()
        return graph

    assert_same_weights(*replay_beside_torch(kind, settings, torch.float64, torch.device("cpu"), record))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_a_cuda_graph_follows_new_data_and_a_scheduler(kind, settings):
    def record(step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            step()
        graph.replay()
        return graph

    stream = torch.cuda.Stream()  # The optimizer is built on the stream that is captured.
    with torch.cuda.stream(stream):
        model, twin = replay_beside_torch(kind, settings, torch.float32, torch.device("cuda", 0), record)
        torch.testing.assert_close(model.state_dict(), twin.float().cuda().state_dict(), rtol=0, atol=1e-5)


def test_a_recorded_step_of_muon_follows_new_data_and_skips_a_spike(capture):
    (model, recorded), (twin, eager) = (tensor_lr(Muon, skip_grad_norm=1e3) for _ in range(2))
    x = rows(0)

    def step(model, optimizer):
        model(x).square().sum().backward()
        optimizer.step()

    step(model, recorded), step(twin, eager)
    with capture() as graph:
        step(model, recorded)
    for index, size in enumerate([1, 1e6, 1], 1):
        x.copy_(rows(index))
        for each in (model, twin):
            each[2].bias.data.fill_(size)
        graph.replay()
        step(twin, eager)
    assert recorded.skipped_steps == eager.skipped_steps == 1
    assert_same_weights(model, twin)
    with pytest.raises(pc.ConfigError, match="tensor_norms"), recorded.tensor_norms(), capture():
        step(model, recorded)


def tensor_lr(kind=AdamW, **options):
    model = mlp()
    return model, DistributedOptimizer(model, kind, mesh=None, **{"lr": torch.tensor(0.01), **options})


@pytest.mark.parametrize(
    ("options", "warm", "message"),
    [
        ({"lr": 0.01}, True, "Pass it as a tensor on the device"),
        ({"loss_scale": DynamicLossScale()}, True, "dynamic loss scale"),
        ({"amsgrad": True}, True, "waits for the device"),
        ({"kind": torch.optim.RMSprop}, True, "waits for the device"),
        ({}, False, "Take an ordinary step"),
    ],
)
def test_a_capture_that_would_go_wrong_is_refused(capture, options, warm, message):
    model, optimizer = tensor_lr(**options)
    train(model, optimizer, None, range(warm))
    with pytest.raises(pc.ConfigError, match=message), capture():
        train(model, optimizer, None, [1])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda optimizer: optimizer.param_groups[0].__setitem__("lr", 0.1), "lr"),
        (lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.2), "weight_decay"),
        (lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), "betas"),
        (lambda optimizer: setattr(optimizer, "max_grad_norm", 2.0), "max_grad_norm"),
        (lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()), "state"),
    ],
)
def test_a_change_that_the_graph_would_miss_is_refused(capture, change, name):
    model, optimizer = tensor_lr()
    train(model, optimizer, None, [0])
    with capture():
        train(model, optimizer, None, [1])
    with pytest.raises(pc.ConfigError, match=f"would not see a new {name}"):
        change(optimizer)
    copy.deepcopy(optimizer.param_groups[0])["lr"] = 0.1


def test_clipping_multiplies_each_type_at_once_by_a_factor_of_that_type():
    model = nn.ParameterList(torch.ones(4, dtype=dtype) for dtype in [torch.bfloat16, torch.float32] * 2)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    with pretending("H100"), Graph() as graph:
        norm = clip_grad_norm_(model, 1.0, mesh=None)
    assert norm == 4
    for name, count in (("_foreach_norm", 2), ("_foreach_mul_", 3)):
        calls = [tree_leaves(args) for func, args, *_ in graph.calls if func.overloadpacket.__name__ == name]
        types = [[x.dtype for x in args if isinstance(x, torch.Tensor)] for args in calls]
        assert types == [[torch.bfloat16] * count, [torch.float32] * count]
    assert all(p.grad.tolist() == pytest.approx([0.25] * 4) for p in model)


@pytest.mark.world(2)
def test_ranks_compare_their_records_again_only_when_one_has_changed(mesh):
    def norm_and_gathers():
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        with comm.trace(votes=True) as trace:
            squares = round(grad_norm(model, mesh=mesh).item() ** 2)
        assert trace.count("all_reduce") == 2
        return squares, trace.count("all_gather") > 0

    model = nn.ParameterDict({"both": torch.ones(3)})
    assert [norm_and_gathers() for _ in range(2)] == [(3, True), (3, False)]
    for rank in (1, 0):  # Rank 1 counts its new parameter until rank 0, with no change on rank 1, has it too.
        if mesh.tp.rank == rank:
            model["later"] = torch.ones(5)
        assert [norm_and_gathers() for _ in range(2)] == [(8, True), (8, False)]
    _owner = mesh.tp.rank and DistributedOptimizer(model, SGD, mesh=None)
    with pytest.raises(pc.ConfigError, match="A DistributedOptimizer keeps the gradient"):
        grad_norm(model, mesh=mesh)


def test_a_growing_background_save_unpins_its_old_memory_first(tmp_path, monkeypatch):
    pinned, most = {}, []

    def register(address, size, flags):
        assert address % 4096 == size % 4096 == 0
        if size > 2**22:
            return 2
        pinned[address] = size
        most.append(sum(pinned.values()))
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    cuda = SimpleNamespace(is_initialized=lambda: True, cudart=lambda: runtime)
    monkeypatch.setattr(
        "parallel_core.dist_checkpointing.staging.torch", SimpleNamespace(**vars(torch) | {"cuda": cuda})
    )
    with pretending("H100"), ckpt.AsyncSaver(mesh=None) as saver:
        for index, size in enumerate([2**18, 2**18, 2**18 + 2**16]):
            saver.save(tmp_path / str(index), {"x": torch.arange(float(size))})
        with pytest.raises(pc.CheckpointError, match="could not pin"):
            saver.save(tmp_path / "large", {"x": torch.zeros(2**21)})
    assert most == pytest.approx([2**20 + 2**16, 2**20 + 2**18 + 2**16], abs=8192)
    assert not pinned
    assert torch.equal(ckpt.load(tmp_path / "2", {}, mesh=None)["x"], torch.arange(2.0**18 + 2**16))


@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_state_that_was_set_aside_keeps_its_values(kind, settings):
    def run(model, optimizer):
        train(model, optimizer, None, [0])
        early = copy.deepcopy(optimizer.state_dict())
        train(model, optimizer, None, [1])
        current = optimizer.state_dict()
        optimizer.load_state_dict(early)
        optimizer.load_state_dict(current)
        train(model, optimizer, None, [2])
        aside = dict(optimizer.state)
        optimizer.state.clear()
        train(model, optimizer, None, [3])
        optimizer.state.update(aside)
        train(model, optimizer, None, [4])

    model, twin = mlp(), mlp()
    run(model, DistributedOptimizer(model, kind, mesh=None, **{"lr": 0.01, **settings}))
    run(twin, kind(twin.parameters(), **{"lr": 0.01, **settings}))
    assert_same_weights(model, twin)


def test_a_patched_step_of_torchs_class_is_called(monkeypatch):
    calls, step, model = [], SGD.step, mlp()
    monkeypatch.setattr(SGD, "step", functools.wraps(step)(lambda self: calls.append(1) or step(self)))
    train(model, DistributedOptimizer(model, SGD, mesh=None, lr=0.1), None, [0])
    assert calls == [1]
