import copy
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.dist_checkpointing import progress
from parallel_core.dist_checkpointing.shard_writer import BLOCK_BYTES
from tests.dist_checkpointing.runs import assert_same


def layers(*names, width=3):
    return nn.ModuleDict({name: nn.Linear(2, width) for name in names})


def trained(model, algorithm=torch.optim.Adam):
    optimizer = algorithm(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"model": layers("a", "b", "c")}, "model/c.weight is missing"),
        (lambda: {"model": layers("a")}, "model/b.bias has no place"),
        (lambda: {"model": layers("a", "b", width=4)}, r"model/a.weight has shape \[3, 2\], not \[4, 2\]"),
        (lambda: {"model": layers("a", "b").double()}, "float32, not torch.float64.*convert_dtype"),
        (lambda: {"model": layers("a", "b"), "epoch": 0}, "epoch is missing"),
        (lambda: {"model": layers("a", "b"), "step": layers()}, "saved as 'value'"),
        (lambda: trained(layers("a", "b"), torch.optim.RMSprop), "state of Adam, not of RMSprop"),
    ],
)
def test_a_state_that_does_not_fit_is_left_untouched(tmp_path, make, message):
    ckpt.save(tmp_path, trained(layers("a", "b")) | {"step": 1}, mesh=None)
    state = make()
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.load(tmp_path, state, mesh=None)
    assert_same(state["model"].state_dict(), before)


@pytest.mark.world(2)
def test_a_lenient_load_reports_what_any_rank_lacks(mesh, shared_path):
    torch.manual_seed(0)
    saved = layers("a", "b", "old")
    ckpt.save(shared_path, {"model": saved}, mesh=mesh)
    model = layers("b", "new") if mesh.world.rank else layers("a")
    report = ckpt.load(shared_path, {"model": model}, mesh=mesh, strict=False)
    assert report.missing == ("model/new.weight", "model/new.bias")
    assert report.unexpected == ("model/old.bias", "model/old.weight")
    assert_same(model["ab"[mesh.world.rank]].weight, saved["ab"[mesh.world.rank]].weight)


@pytest.mark.parametrize(
    "rename",
    [
        {"model": "net", "model/a": "net/first"},
        lambda name: name.replace("model", "net").replace("/a.", "/first."),
    ],
)
def test_renamed_weights_keep_their_optimizer_state(tmp_path, rename):
    saved, model = trained(layers("a", "ab")), layers("first", "ab")
    ckpt.save(tmp_path, saved, mesh=None)
    optimizer = torch.optim.Adam(model.parameters())
    ckpt.load(tmp_path, {"net": model, "optimizer": optimizer}, mesh=None, rename=rename)
    assert_same(list(model.parameters()), list(saved["model"].parameters()))
    assert_same(optimizer.state_dict()["state"], saved["optimizer"].state_dict()["state"])


def test_two_names_cannot_be_renamed_to_one(tmp_path):
    ckpt.save(tmp_path, {"model": layers("a", "b")}, mesh=None)
    with pytest.raises(pc.CheckpointError, match="the same name"):
        ckpt.load(tmp_path, {"model": layers("a")}, mesh=None, rename={"model/b": "model/a"})


def test_modules_only_in_another_type(tmp_path):
    saved, model = trained(layers("a")), layers("a").bfloat16()
    ckpt.save(tmp_path, saved | {"step": 1}, mesh=None)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    assert ckpt.load(tmp_path, state, mesh=None, modules_only=True, convert_dtype=True) == {}
    assert_same(model["a"].weight, saved["model"]["a"].weight.bfloat16())
    assert not state["optimizer"].state


def test_a_checkpoint_of_the_trainable_parameters_leaves_the_others_alone(tmp_path):
    saved, model = layers("base", "adapter"), layers("base", "adapter")
    saved["base"].requires_grad_(False)
    ckpt.save(tmp_path, trained(saved), mesh=None, trainable_only=True)
    assert not [name for name in ckpt.Checkpoint(tmp_path).tensors if "base" in name]
    base = model["base"].requires_grad_(False).weight.clone()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    ckpt.load(tmp_path, state, mesh=None, allow_changes=["frozen"])
    assert_same([model["base"].weight, model["adapter"].weight], [base, saved["adapter"].weight])
    with pytest.raises(pc.CheckpointError, match=r"base\.weight is on the meta device and is not stored"):
        ckpt.load(tmp_path, {"model": layers("base", "adapter").to("meta")}, mesh=None)


def test_a_tied_weight_is_stored_once_and_loads_under_either_name(tmp_path):
    def tied(*names):
        model = layers(*names)
        model[names[1]].weight = model[names[0]].weight
        return model

    saved = tied("a", "b")
    ckpt.save(tmp_path, {"model": saved}, mesh=None)
    assert "model/b.weight" not in ckpt.Checkpoint(tmp_path).tensors
    for model in (tied("b", "a"), layers("a", "b")):
        ckpt.load(tmp_path, {"model": model}, mesh=None)
        assert_same(dict(model.state_dict()), dict(saved.state_dict()))


def test_parameters_of_one_group_must_have_been_saved_with_one_setting(tmp_path):
    model = layers("a")
    groups = [{"params": [model["a"].weight], "lr": 1.0}, {"params": [model["a"].bias]}]
    ckpt.save(tmp_path, {"model": model, "optimizer": torch.optim.SGD(groups)}, mesh=None)
    with pytest.raises(pc.CheckpointError, match="different settings"):
        ckpt.load(tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, mesh=None)


@pytest.mark.world(2)
def test_state_that_is_not_element_wise_is_refused_for_a_split_parameter(mesh, shared_path):
    state = trained(tp.ColumnParallelLinear(4, 4, bias=False, group=mesh.tp), torch.optim.Adafactor)
    with pytest.raises(pc.CheckpointError, match="row_var"):
        ckpt.save(shared_path, state, mesh=mesh)


@pytest.mark.world(2)
def test_a_save_over_too_few_ranks_finds_the_gap(mesh, tmp_path):
    with pytest.raises(pc.CheckpointError, match="model/weight exactly once: its boxes hold 8 elements"):
        ckpt.save(tmp_path, {"model": tp.ColumnParallelLinear(4, 4, group=mesh.tp)}, mesh=None)


@pytest.mark.world(2)
def test_copies_share_the_writing_and_a_rank_reads_only_its_boxes(mesh, shared_path, monkeypatch):
    saved = nn.Linear(1000, 1001, bias=False)
    ckpt.save(shared_path, {"model": saved}, mesh=mesh)
    sizes = [path.stat().st_size for path in shared_path.glob("*.safetensors")]
    assert sum(sizes) < saved.weight.nbytes + 4096
    assert max(sizes) < 0.51 * sum(sizes)

    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    model = tp.ColumnParallelLinear(1000, 1001, bias=False, group=mesh.tp)
    ckpt.load(shared_path, {"model": model}, mesh=mesh)
    assert sum(counts) < model.weight.nbytes + 2 * BLOCK_BYTES
    assert_same(pc.full_state_dict(model)["weight"], saved.weight.detach())


def test_any_slice_of_a_tensor_reads_without_a_process_group(tmp_path):
    whole = torch.randn(3, 700, 1001).permute(0, 2, 1)
    ckpt.save(tmp_path, {"whole": whole}, mesh=None)
    stored = ckpt.Checkpoint(tmp_path)
    assert stored.tensors["whole"] == (torch.float32, (3, 1001, 700))
    assert stored.library == pc.__version__

    @given(st.lists(st.builds(slice, st.integers(-3, 2), st.none() | st.integers(0, 1001)), max_size=3))
    def check(index):
        assert_same(stored.read("whole", *index), whole[tuple(index)])

    check()
    with pytest.raises(pc.InputError, match="no step"):
        stored.read("whole", slice(0, 3, 2))
    with pytest.raises(pc.CheckpointError, match="no tensor 'hole'"):
        stored.read("hole")


def test_a_load_needs_little_memory_and_so_does_a_save(tmp_path):
    from benchmarks.harness import Contender
    from benchmarks.memory import peak_bytes

    state, cpu = {"turned": torch.zeros(2048, 2048).t()}, torch.device("cpu")
    for work in (ckpt.save, ckpt.load):
        assert peak_bytes(Contender(lambda work=work: work(tmp_path, state, mesh=None)), cpu) < 3 << 20


def test_progress_counts_every_byte(tmp_path, capsys, monkeypatch):
    state, calls = {"values": torch.zeros(5 << 20, dtype=torch.uint8)}, []
    for work in (
        lambda report: ckpt.save(tmp_path, state, mesh=None, progress=report),
        lambda report: ckpt.load(tmp_path, state, mesh=None, progress=report),
        lambda report: ckpt.Checkpoint(tmp_path).verify(progress=report),
    ):
        calls.clear()
        work(lambda done, total: calls.append((done, total)))
        assert len(calls) > 2
        assert calls[-1][0] == calls[-1][1] >= 5 << 20
    monkeypatch.setattr(progress, "_INTERVAL", 0)
    ckpt.load(tmp_path, state, mesh=None)
    assert "4 of this process's 5 MiB" in capsys.readouterr().err


def test_a_state_dict_is_filled_in_place_or_refused(tmp_path):
    saved, model = layers("a"), layers("a")
    ckpt.save(tmp_path, {"weights": saved.state_dict(), "row": list(torch.arange(2))}, mesh=None)
    values = ckpt.load(tmp_path, {"weights": model.state_dict(), "row": [torch.tensor(9)] * 2}, mesh=None)
    assert_same([model.state_dict(), values["row"]], [saved.state_dict(), list(torch.arange(2))])
    for other, message in (
        (layers("a", "b"), r"weights/b.weight \(a tensor\) is missing"),
        (layers("a", width=4), "has shape"),
        (layers("a").double(), "convert_dtype"),
        (layers("a").to("meta"), "meta device"),
    ):
        with pytest.raises(pc.CheckpointError, match=message):
            ckpt.load(tmp_path, {"weights": other.state_dict()}, mesh=None)


def test_a_parameter_that_was_frozen_after_training_keeps_its_moments(tmp_path):
    saved, model = trained(layers("base", "adapter")), layers("base", "adapter")
    model["base"].load_state_dict(saved["model"]["base"].state_dict())
    saved["model"]["base"].requires_grad_(False)
    ckpt.save(tmp_path, saved, mesh=None, trainable_only=True)
    optimizer, base = torch.optim.Adam(model.parameters()), model["base"].requires_grad_(False).weight.clone()
    ckpt.load(tmp_path, {"model": model, "optimizer": optimizer}, mesh=None)
    assert_same(optimizer.state_dict()["state"], saved["optimizer"].state_dict()["state"])
    assert_same(model["base"].weight, base)


@pytest.mark.parametrize("hidden", [{"slow_weights": [1.0]}, {"state": {0: {"step": 1}}}])
def test_an_optimizer_whose_state_lies_elsewhere_is_refused(tmp_path, hidden):
    class Wrapper(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | hidden

    state = trained(layers("a"), Wrapper)
    with pytest.raises(pc.CheckpointError, match="a Wrapper, keeps state that is not under its parameters"):
        ckpt.save(tmp_path, state, mesh=None)
    hidden = {}
    ckpt.save(tmp_path, state, mesh=None)


def test_a_load_opens_files_no_more_often_for_more_parameters(tmp_path, monkeypatch):
    calls, real = [], os.open

    def opens(names):
        state = trained(layers(*names))
        ckpt.save(tmp_path, state, mesh=None)
        calls.clear()
        ckpt.load(tmp_path, state, mesh=None)
        return len(calls)

    monkeypatch.setattr(os, "open", lambda *arguments: calls.append(None) or real(*arguments))
    assert opens("abcdefgh") == opens("a") > 0


def test_a_conversion_that_would_overflow_is_refused(tmp_path):
    saved = layers("a")
    saved["a"].bias.data[:2] = torch.tensor([-torch.inf, 6e4])
    ckpt.save(tmp_path, {"model": saved}, mesh=None)
    ckpt.load(tmp_path, {"model": layers("a").half()}, mesh=None, convert_dtype=True)
    saved["a"].bias.data[1] = -1e5
    ckpt.save(tmp_path, {"model": saved}, mesh=None)
    with pytest.raises(pc.CheckpointError, match=r"a\.bias has a value of size 1e\+05, and torch\.float16"):
        ckpt.load(tmp_path, {"model": layers("a").half()}, mesh=None, convert_dtype=True)
