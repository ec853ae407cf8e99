"""Paired passes: on paper, against one process, and in the trace of a real run."""

import contextvars
import copy
import signal
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._inductor import cudagraph_trees
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import _torch, comm, lora, models
from parallel_core import pipeline_parallel as pp
from parallel_core._autograd import offload, weight_grads
from parallel_core.comm.row_exchange import RowExchange
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import fully_shard
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact
from tests.harness.configs import LLAMA
from tests.harness.streams import Races
from tests.pipeline_parallel.toys import Link, assert_step_matches, chain, microbatches, pipeline_of

NAME = "dual_pipe_v"
EXPERTS = models.MoEConfig(num_experts=4, top_k=2, ffn_hidden=6, balance_loss=0.5)
MOE = replace(LLAMA, layers=4, init_std=0.3, tie_embeddings=True, hidden_dropout=0.2, moe=EXPERTS)
IDS = torch.randint(37, (10, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("ranks", "count"), [(1, 8), (2, 16), (4, 8), (4, 32), (8, 32), (8, 64)])
def test_the_simulator_hides_all_but_the_filling_and_draining(ranks, count):
    schedule = pp.build_schedule(NAME, ranks=ranks, microbatches=count)
    free, slow = (pp.simulate(schedule, all_to_all=cost) for cost in (0, 1))
    assert (free.idle, free.peak_activations) == (ranks - 1, ranks + 0.5)
    assert slow.exposed == 3 * ranks - 1
    if count >= 8 * ranks:
        assert max(slow.exposed, slow.makespan - free.makespan) <= 0.2 * 2 * count
    unpaired = pp.simulate(pp.Schedule(schedule.actions), all_to_all=1)
    assert unpaired.exposed == 2 * count


@pytest.mark.parametrize(("link", "seconds"), [(0, 8), (2, 8), (4, 10), (10, 20)])
def test_a_pair_is_bound_by_the_device_then_by_its_backward_and_then_by_the_link(link, seconds):
    schedule = pp.Schedule("0F0 1F0 0F1&1B0 1F1 0B0 1B1 0B1")
    row = pp.simulate(schedule, forward=4, input_grad=8, weight_grad=4, all_to_all=2 * link).timeline[0]
    assert row[2].end - row[2].start == row[3].end - row[3].start == seconds


def test_pairs_are_written_checked_and_verified():
    schedule = pp.build_schedule(NAME, ranks=3, microbatches=7)
    assert pp.Schedule(str(schedule)) == schedule != pp.Schedule(schedule.actions)
    assert pp.build_schedule(NAME, ranks=3, microbatches=7, kept=1 / 16).pairs == schedule.pairs
    pair = pp.Action(0, "F", 0), pp.Action(1, "B", 0)
    with pytest.raises(pc.ConfigError, match="rank 0 is at 0F0&1B0, which needs 1F0 of rank 0"):
        pp.verify(pp.Schedule([[pair, pp.Action(1, "F", 0), pp.Action(0, "B", 0)]]))
    locked = pp.Schedule(["0F0 3F0 3B0 0F1 3F1&0B0 3B1 0B1", "1F0 2F0 1F1 2F1 2B0 2B1 1B0 1B1"])
    pp.verify(pp.Schedule(["0F0 3F0 3B0 0F1 3F1 3B1 0B0 0B1", locked.actions[1]]))
    with pytest.raises(pc.ConfigError, match="rank 0 is at 3F1&0B0, which needs 1B0 of rank 1"):
        pp.verify(locked)
    for text in ("0F1&0B0", "1B0&0F1", "0F1&1W0", "0F1&1F0"):
        with pytest.raises(pc.ConfigError, match="is no pair"):
            pp.Schedule([text])
    with pytest.raises(pc.ConfigError, match="is no action"):
        pp.Schedule(["0F1&1B0&2B0"])


class Products(_torch.TorchDispatchMode):
    """For each matmul, how many events the trace had by then, and whether it ran on the caller's thread."""

    def __init__(self, trace):
        super().__init__()
        self.trace, self.caller, self.seen, self.posted = trace, threading.current_thread(), [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        at, mine = len(self.trace.events), threading.current_thread() is self.caller
        self.posted.setdefault(at - 1, mine)  # The first operator after an event is that of its own thread.
        if "mm" in func.overloadpacket.__name__:
            self.seen.append((at, mine))
        return func(*args, **(kwargs or {}))

    def hidden(self):
        """How many all-to-alls flew under a matmul of the other half: of forward, and of backward."""
        events = list(enumerate(self.trace.events))
        waits = {event.handle: at for at, event in events if event.kind == "wait"}
        flights = [(at, waits[event.handle]) for at, event in events if event.kind == "all_to_all"]
        counts = Counter(
            mine
            for start, end in flights
            for mine in {mine for at, mine in self.seen if start < at <= end} - {self.posted[start]}
        )
        return counts[True], counts[False]


def batch_of(rows):
    return {"input_ids": IDS[rows, :-1], "targets": IDS[rows, 1:], "sample_ids": rows}


def step(model, mesh, count):
    rows = torch.arange(len(IDS)).tensor_split(mesh.dp.size)[mesh.dp.rank]
    return model.pipeline().step([batch_of(some) for some in rows.tensor_split(count)]).loss


@pytest.fixture(scope="module")
def expected():
    single = models.build(MOE, dtype=torch.float64)
    output = single(**batch_of(torch.arange(len(IDS))))
    (loss := output.loss_sum + output.aux_loss_sum).backward()
    return loss.detach(), pc.full_grads(single)


def case(world, name, sizes, options=None, sharding=None):
    return pytest.param(sizes, options or {}, sharding, id=name, marks=pytest.mark.world(world))


@pytest.mark.parametrize(
    ("sizes", "options", "sharding"),
    [
        case(2, "tp", {"tp": 2, "ep": 2}, {"recompute": "selective"}),
        case(2, "recompute", {"ep": 2}, {"recompute": "full"}),
        case(2, "sharded", {"ep": 2}, {}, {"reshard_after_forward": True}),
        case(2, "chunks", {"ep": 2}, {"expert_chunks": 2}),
        case(4, "nodes", {"ep": 4, "node_size": 2}),  # Two hops each way, of which one is hidden.
        case(4, "pp", {"pp": 2, "ep": 2}),
        case(4, "pp-sharded", {"pp": 2, "ep": 2}, {}, {"reshard_after_forward": False}),
    ],
)
def test_each_all_to_all_of_a_pair_flies_under_the_other_half(make_mesh, expected, sizes, options, sharding):
    mesh = make_mesh(**sizes)
    layers, count = 2 // mesh.pp.size, 1 + 2 * mesh.pp.size
    cut = [layers] * 2 * mesh.pp.size
    model = models.build(MOE, mesh=mesh, dtype=torch.float64, schedule=NAME, stage_layers=cut, **options)
    if sharding is not None:
        fully_shard(model, mesh=mesh, **sharding)
    with comm.trace() as trace, Products(trace) as products:
        loss = step(model, mesh, count)
    assert_exact(loss.new_tensor(gather_values(loss.item(), mesh.dp_cp)).sum(), expected[0])
    assert_exact(pc.full_grads(model, mesh=mesh), expected[1])
    schedule = pp.build_schedule(NAME, ranks=mesh.pp.size, microbatches=count)
    each_way = 2 * layers * sum(action in schedule.pairs for action in schedule.actions[mesh.pp.rank])
    each_way *= options.get("expert_chunks", 1)
    if options.get("recompute") == "full":  # Backward has twice as many, and two come with no matmul between.
        assert products.hidden()[0] >= each_way >= products.hidden()[1] >= each_way / 2
    else:
        assert products.hidden() == (each_way, each_way)


@pytest.mark.world(2)
def test_offloaded_activations_travel_once_each_way_with_no_race(make_mesh, monkeypatch):
    monkeypatch.setattr(offload, "MIN_BYTES", 256)
    monkeypatch.setattr(offload, "_offloaders", offload._Offloaders())
    mesh, grads = make_mesh(ep=2), []
    for on in (False, True):
        with pretending("H100") as card:
            model = models.build(MOE, mesh=mesh, schedule=NAME, offload=on)
            with Races(card.streams) as races:
                step(model, mesh, 3)
        grads.append([parameter.grad for parameter in model.parameters()])
    assert all(map(torch.equal, *grads))
    assert races.copied["out"] == races.copied["in"] > 0


@pytest.mark.world(2)
@pytest.mark.parametrize("caller", ["loss_fn", "hook"])
def test_a_reference_pass_within_forward_does_not_meet_a_recomputation(make_mesh, caller):
    mesh = make_mesh(ep=2)
    rows = (2 * mesh.dp.rank + torch.arange(2)).split(1)

    def grads(**options):
        model = models.build(MOE, mesh=mesh, dtype=torch.float64, recompute="full", **options)
        lora.apply(model, rank=2)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.fill_(0.1)
        references = []

        def in_eval_mode(output, microbatch):
            with torch.no_grad():
                references.append(model.eval()(**microbatch).loss_sum)
            model.train()
            return output.loss_sum

        def without_adapters(*_):
            if torch.is_grad_enabled():
                with torch.no_grad(), lora.disabled(model):
                    references.append(model(**batch_of(rows[0])).loss_sum)

        if caller == "hook":
            model.layers["3"].register_forward_pre_hook(without_adapters)
        model.pipeline(in_eval_mode if caller == "loss_fn" else None).step(map(batch_of, rows))
        return pc.full_grads(model, mesh=mesh) | {"references": torch.stack(references)}

    assert_exact(grads(schedule=NAME, stage_layers=[3, 1]), grads())


def test_a_dry_run_counts_the_backward_half():
    job = {"world_size": 2, "ep": 2, "length": 8, "microbatches": 3, "fully_shard": True}
    paired, plain = (
        models.dry_run(replace(MOE, layers=2), schedule=name, **job) for name in (NAME, "zero_bubble_v")
    )
    assert paired.bytes_sent["ep"] == plain.bytes_sent["ep"] > 0
    assert paired.gradient_bytes == plain.gradient_bytes


class Swapping(Link):
    """Sends its rows to the other rank and back, and calls `visit` while they are there, in both passes."""

    group = pc.Group()

    def visit(self, half):
        pass

    def forward(self, previous, microbatch):
        x = self.linear(microbatch if previous is None else previous).tanh()
        x = self.there_and_back(x.flatten(0, 1)).view_as(x)
        return (x - microbatch).square().sum() if self.last else x

    def there_and_back(self, x):
        x = self.swap(x).sin()
        self.visit("forward")
        x.register_hook(lambda _: self.visit("backward"))
        return self.swap(x)

    def swap(self, x):
        if self.group.size == 1:
            return x
        rows = [len(x) * (rank != self.group.rank) for rank in range(2)]
        return RowExchange(x, self.group, send=rows, receive=rows).wait()


def swapping(stages, mesh, schedule=NAME):
    pipeline = pipeline_of(stages, mesh.pp, schedule)
    for stage in pipeline.stages.values():
        stage.group = mesh.dp
    return pipeline


class Random(Swapping):
    def forward(self, *inputs):
        return checkpoint(super().forward, *inputs, use_reentrant=False)

    def swap(self, x):
        return super().swap(x * torch.rand_like(x)) * torch.rand_like(x)


@pytest.mark.world(2)
def test_a_recomputation_and_a_forward_keep_their_own_random_numbers(make_mesh):
    mesh, results = make_mesh(), []
    paired = pp.build_schedule(NAME, ranks=1, microbatches=4)
    for schedule in (paired, pp.Schedule(paired.actions)):
        pipeline = swapping(chain(2, Random), mesh, schedule)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            loss = pipeline.step(microbatches(4)).loss
            results.append([loss, torch.rand(1), *(parameter.grad for parameter in pipeline.parameters())])
    assert all(map(torch.equal, *results))


class Passing(_torch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.world(2)
def test_each_half_has_the_state_that_it_would_have_alone(make_mesh):
    mesh, variable, seen = make_mesh(), contextvars.ContextVar("variable"), []
    graphs = cudagraph_trees.get_container(0)

    class Watching(Swapping):
        def forward(self, *inputs):
            return checkpoint(
                super().forward, *inputs, use_reentrant=False, context_fn=lambda: (Passing(), Passing())
            )

        def visit(self, half):
            if half == "forward":  # A backward pass within forward must not wait for the other half.
                leaf = torch.ones((), device="cpu", requires_grad=True)
                torch.autograd.grad(leaf + 1, leaf)
            queue = weight_grads._collecting.get()
            assert queue._module is self
            assert cudagraph_trees.get_container(0) is graphs
            assert weight_grads._for_compiler.token is queue._token
            modes = _python_dispatch._get_current_dispatch_mode_stack()
            state = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), modes[0], torch.empty(0).device
            seen.append((half, self.last, variable.get(), _torch.saved_tensors_hooks() is None, *state))

    def states(schedule):
        pipeline, batch = swapping(chain(2, Watching), mesh, schedule), microbatches(3)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
        with torch.autocast("cpu"), hooks, mode, torch.device("meta"):
            pipeline.step(batch)
        assert not _python_dispatch.is_in_torch_dispatch_mode()
        assert weight_grads._for_compiler.token is None
        return Counter(seen.pop() for _ in list(seen))

    variable.set(7)
    mode, paired = Passing(), pp.Schedule("0F0 1F0 0F1&1I0 1F1&0B0 1W0 0F2&1B1 1F2&0I1 1B2 0B2 0W1")
    assert states(paired) == states(pp.Schedule(paired.actions))


@pytest.mark.parametrize(
    "sizes", [pytest.param({"pp": size}, marks=pytest.mark.world(2 * size)) for size in (1, 2)]
)
@pytest.mark.parametrize(
    ("half", "kind"),
    [("forward", ZeroDivisionError), ("backward", ZeroDivisionError), ("backward", KeyboardInterrupt)],
)
def test_an_error_in_either_half_reaches_every_rank(make_mesh, sizes, half, kind):
    mesh = make_mesh(**sizes)
    stages, batch = chain(2 * mesh.pp.size, Swapping), microbatches(5)
    pipeline = swapping(stages, mesh)
    schedule = pp.build_schedule(NAME, ranks=mesh.pp.size, microbatches=5)
    pair = [pair for pair in schedule.pairs.items() if pair[0] in schedule.actions[0]][1]
    action, visits = pair[half == "backward"], Counter()

    def visit(found):
        visits[found] += 1
        if found == half and visits[half] == action.microbatch + 1:
            if kind is not KeyboardInterrupt:
                raise kind("on purpose")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    if mesh.pp.rank == 0:
        pipeline.stages[str(action.stage)].visit = visit
    # A Ctrl-C lands on the caller's thread, which is waiting for its turn.
    name, (stage, _, index) = ("forward", pair[0]) if kind is KeyboardInterrupt else (half, action)
    where = f"in the {name} pass of stage {stage}, microbatch {index}"
    with pytest.raises(pc.CommError if mesh.pp.rank else kind, match=where):
        pipeline.step(batch)
    pipeline.zero_grad()
    assert_step_matches(pipeline, stages, batch)


@pytest.mark.world(2)
def test_stages_that_share_a_block_run_one_after_the_other(make_mesh):
    mesh, stages = make_mesh(), chain(2, Swapping)
    for shared, overlaps in ((nn.Identity(), True), (nn.Sequential(nn.Identity()), False)):
        pipeline = swapping(copy.deepcopy(stages), mesh)
        for stage in pipeline.stages.values():
            stage.shared = shared
        with comm.trace() as trace, Products(trace) as products, pipeline.record() as recording:
            assert_step_matches(pipeline, copy.deepcopy(stages), microbatches(3))
        assert any(products.hidden()) == overlaps
        assert min(recording.costs()["forward"]) > 0
