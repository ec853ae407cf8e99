"""What we rely on in each private name of torch. After an upgrade of torch, these say which has changed."""

import re
import threading

import pytest
import torch
import torch.distributed as dist

from parallel_core import _torch, comm
from parallel_core.models import DecoderConfig, ModelOutput, dry_run
from tests.harness.launch import ROOT


def test_no_other_file_uses_a_private_name():
    private = re.compile(r"(?<![\w.])(torch|dist|c10d)(\.\w+)*\._(?!_)|from torch\S* import _")
    using = {path.name for path in ROOT.glob("parallel_core/**/*.py") if private.search(path.read_text())}
    assert using == {"_torch.py"}


def test_the_fused_operators_equal_their_loops():
    tensors, eight, two = (
        [torch.tensor([3.0, 4.0])],
        torch.ones(16, 16).to(torch.float8_e4m3fn),
        torch.tensor(2.0),
    )
    _torch.foreach_mul_(tensors, two)
    assert _torch.foreach_norm(tensors, 2, dtype=torch.float64)[0] == 10
    _torch.foreach_copy_(narrow := [torch.empty(2, dtype=torch.bfloat16)], tensors)
    assert narrow[0].tolist() == [6, 8]
    _torch.foreach_zero_(tensors)
    assert not tensors[0].any()
    assert (_torch.scaled_mm(eight, eight.t(), two, two, out_dtype=torch.float32) == 64).all()


def test_autograd_says_whether_it_runs_and_which_leaves_it_will_reach():
    leaves, seen = [torch.ones(1, requires_grad=True) for _ in range(2)], []
    nodes, out = [torch.autograd.graph.get_gradient_edge(x).node for x in leaves], leaves[0] * leaves[1]
    out.register_hook(
        lambda _: seen.extend([_torch.in_backward(), *map(_torch.will_engine_execute_node, nodes)])
    )
    out.backward(inputs=leaves[:1])
    assert [*seen, _torch.in_backward()] == [True, True, False, False]


def test_autograd_says_whether_it_reaches_all_leaves():
    leaf, seen = torch.ones(1, requires_grad=True), []
    for run in (
        torch.Tensor.backward,
        lambda y: y.backward(inputs=[leaf]),
        lambda y: torch.autograd.grad(y, leaf),
    ):
        out = 2 * leaf
        out.register_hook(lambda _: seen.append(_torch.backward_reaches_all_leaves()))
        run(out)
    assert [*seen, _torch.backward_reaches_all_leaves()] == [True, False, False, False]


def test_the_roots_of_the_running_backward_pass_are_found():
    middle, seen = torch.ones(1, requires_grad=True).exp(), []
    roots = [middle.sin(), middle.cos()]
    middle.register_hook(lambda _: seen.extend(_torch.backward_roots()))
    roots[0].backward(retain_graph=True)
    torch.autograd.backward([roots[0], torch.autograd.graph.get_gradient_edge(roots[1])], [torch.ones(1)] * 2)
    assert seen == [root.grad_fn for root in (roots[0], *roots)]


def test_the_roots_are_found_from_another_thread_than_the_callers():
    """As on a GPU. Here the engine moves to a new thread once passes are nested 60 deep."""
    seen, expected = [], []

    def nest(depth):
        with torch.enable_grad():
            middle = torch.ones(1, requires_grad=True).exp()
            root = middle.sin()
        caller = threading.get_ident()

        def hook(_):
            if threading.get_ident() != caller:
                seen.extend(_torch.backward_roots())
                expected.append(root.grad_fn)
            elif depth < 80:
                nest(depth + 1)

        middle.register_hook(hook)
        root.backward()

    nest(0)
    assert len(expected) == 1
    assert seen == expected


def test_the_innermost_saved_tensor_hooks_are_found():
    assert _torch.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, round):
        assert tuple(_torch.saved_tensors_hooks()) == (abs, round)


def test_code_that_runs_between_compiled_graphs_knows_it():
    seen = []

    @torch.compiler.disable(recursive=False)
    def between():
        seen.append(_torch.may_compile())

    torch.compile(lambda: between(), backend="eager")()
    between()
    assert seen == [True, False]


def test_a_view_shares_a_storage():
    x = torch.ones(2)
    assert not _torch.storage_is_shared(x)
    assert _torch.storage_is_shared(x[:1])
    assert not _torch.storage_is_shared(x[:1], 2)


def test_modes_and_subclasses_can_be_stepped_around():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **options):
            raise AssertionError

    x = torch.ones(1)
    with comm.count_host_syncs() as syncs:  # It is a TorchDispatchMode.
        with _torch.disable_current_modes():
            assert (x.item(), _torch.uncounted_tolist(x), _torch.uncounted_numpy(x)[0]) == (1, [1], 1)
        x.item()
    assert len(syncs) == 1
    refusing = x.as_subclass(Refusing)
    with _torch.DisableTorchFunctionSubclass():
        assert refusing.sum() == 1


def test_trees_have_paths_and_leaves():
    tree = _torch.tree_map_only(int, str, {"a": [1, 2.0]})
    assert _torch.tree_leaves(tree) == ["1", 2.0]
    assert _torch.keystr(_torch.tree_flatten_with_path(tree)[0][1][0]) == "['a'][1]"


def test_the_compiler_skips_what_is_disabled_and_takes_marked_sizes_and_replaced_fields():
    graphs, skipped = [], _torch.disable_dynamo(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: skipped(), backend="eager")()
    assert _torch.compiler_loaded()
    assert (
        torch.compile(lambda x: x + _torch.exporting(), backend="eager", fullgraph=True)(torch.zeros(1)) == 0
    )
    compiled = torch.compile(
        lambda x: _torch.replaced(ModelOutput(), logits=x + 1),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for x in map(torch.zeros, (3, 5)):
        _torch.mark_dynamic(x, 0)
        assert compiled(x).logits.sum() == len(x)
    assert len(graphs) == 1


def test_a_dry_run_gets_fake_groups_with_no_default_group():
    config = DecoderConfig(vocab_size=8, hidden=8, layers=1, heads=2, ffn_hidden=8)
    assert dry_run(config, world_size=4, tp=2, length=4, rank=3).sizes["dp"] == 2
    assert not dist.is_initialized()


@pytest.mark.world(2)
def test_a_new_subgroup_has_the_given_ranks_and_can_be_found_by_name(mesh):
    made, x = _torch.new_subgroup(mesh.tp.process_group, "a side group", [0, 1], "gloo"), torch.ones(1)
    dist.all_reduce(x, group=_torch.resolve_process_group("a side group"))
    assert (x.item(), dist.get_process_group_ranks(made)) == (2, [0, 1])
    total = _torch.functional_collectives.all_reduce(x, "sum", "a side group")
    assert _torch.functional_collectives.wait_tensor(total) == 4
    dist.destroy_process_group(made)


@pytest.mark.world(2)
def test_a_subgroup_is_never_split_from_a_default_group_that_is_bound_to_a_device(mesh, monkeypatch):
    """A split would wait for the ranks outside it."""
    default, rank, sources = dist.group.WORLD, dist.get_rank(), []
    monkeypatch.setattr(dist.distributed_c10d, "_get_split_source", sources.append)
    before, default.bound_device_id = default.bound_device_id, torch.device("cuda", 0)
    try:
        made = _torch.new_subgroup(mesh.tp.process_group, f"only {rank}", [rank], "gloo")
        assert (sources, default.bound_device_id) == ([], torch.device("cuda", 0))
    finally:
        default.bound_device_id = before
    assert dist.get_process_group_ranks(made) == [rank]
    dist.destroy_process_group(made)


def test_a_function_can_run_eagerly_with_no_graph_break():
    seen = []

    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        seen.append(torch.compiler.is_compiling())
        return inner(x)

    _torch.run_eagerly(outer, callees=False)
    assert torch.compile(outer, backend="eager", fullgraph=True)(torch.zeros(())) == 1
    assert torch.compile(lambda x: outer(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1
    assert seen == [False, True]
