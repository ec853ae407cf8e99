import math
import random
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core.dist_checkpointing.manifest import DTYPES
from tests.dist_checkpointing.runs import assert_same

ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.sampled_from(["tuple", "tensor", "dict"])
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner)
)


def round_trip(path, value):
    ckpt.save(path, {"value": value}, mesh=None)
    return ckpt.load(path, {}, mesh=None)["value"]


@given(VALUES)
def test_plain_values_come_back_with_their_types(tmp_path, value):
    assert repr(round_trip(tmp_path, value)) == repr(value)


def test_what_json_lacks_comes_back(tmp_path):
    value = [
        {1: (math.inf, -math.inf, math.nan), "1": -0.0},
        Counter([3, 3]),
        {4},
        frozenset(),
        torch.int8,
        2**200,
    ]
    assert repr(round_trip(tmp_path, value)) == repr(value)


def test_tensors_of_every_type_and_stride_come_back(tmp_path):
    noise = torch.randint(2, (6, 16), dtype=torch.uint8)
    value = {name: noise.view(dtype).t() for name, dtype in DTYPES.items()}
    value |= {1: torch.tensor(1.5), "1": torch.empty(0, 3), "wide": torch.arange(3).expand(2, 3)}
    value["conjugate"] = torch.tensor([1 + 2j]).conj()
    for name, tensor in round_trip(tmp_path, value).items():
        assert (tensor.dtype, tensor.tolist()) == (value[name].dtype, value[name].tolist())


def test_arrays_come_back_as_arrays(tmp_path):
    array, scalar = round_trip(tmp_path, [np.arange(6, dtype=">u4").reshape(2, 3)[::-1], np.float32(0.5)])
    assert (array.dtype, array.tolist(), scalar) == (np.uint32, [[3, 4, 5], [0, 1, 2]], 0.5)


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"deep": [object()]}, r"value/deep/0 is a builtins.object.*without pickle"),
        (namedtuple("Pair", "a b")(1, 2), "Pair"),
        ([nn.Linear(1, 1)], "key of its own"),
        (LOOP, "contains itself"),
        (torch.ones(1).to_sparse(), "dense"),
        (torch.ones(1, dtype=torch.complex128), "complex128"),
        (nn.Linear(1, 1, device="meta"), "meta device"),
        (torch.optim.SGD(nn.Linear(1, 1).parameters()), "put the module into the state"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path, value, message):
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.save(tmp_path / "step", {"value": value}, mesh=None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("state", [nn.Linear(1, 1), {1: 2}, {"a/b": 1}, {"": 1}])
def test_a_state_is_a_dict_of_simple_keys(tmp_path, state):
    with pytest.raises(pc.ConfigError, match="state"):
        ckpt.save(tmp_path, state, mesh=None)


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda rank: {"step": 7 + rank},
            "step differs between ranks: rank 0 has 7 and rank 1 has 8.*PerRank",
        ),
        (lambda rank: {"loss": [torch.tensor(rank)]}, "loss/0 differs between ranks"),
        (lambda rank: {f"key{rank}": 0}, "same keys"),
        (
            lambda rank: {"model": nn.Linear(2, 2 + rank)},
            r"model/weight is .*\[2, 2\] on rank 0.*\[3, 2\] on rank 1",
        ),
        (lambda rank: {"odd": object() if rank else 0}, "without pickle"),
    ],
)
def test_ranks_that_disagree_all_raise(mesh, shared_path, make, message):
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.save(shared_path, make(mesh.world.rank), mesh=mesh)
    assert not list(shared_path.iterdir())


@pytest.mark.world(2)
def test_the_order_of_a_dict_is_no_disagreement(mesh, shared_path):
    pairs = [("a", {"x": 1, "y": 2}), ("b", 2)][:: -1 if mesh.world.rank else 1]
    ckpt.save(shared_path, dict(pairs, inner=dict(pairs)), mesh=mesh)
    assert ckpt.load(shared_path, {}, mesh=mesh) == dict(pairs, inner=dict(pairs))


@pytest.mark.world(2)
def test_each_rank_gets_its_own_values_and_streams(mesh, shared_path):
    rank, generator = mesh.world.rank, torch.Generator()
    for seed in (generator.manual_seed, torch.manual_seed, np.random.seed, random.seed):
        seed(rank)
    streams = {"random": ckpt.RandomState(), "generator": ckpt.PerRank(generator)}
    values = {"own": {"at": ckpt.PerRank([rank, torch.ones(rank)])}, "alike": ckpt.PerRank(torch.ones(2))}
    ckpt.save(shared_path, streams | values, mesh=mesh)

    def draw():
        return [torch.rand(()).item(), np.random.rand(), random.random(), torch.rand((), generator=generator)]

    expected = draw()
    assert_same(ckpt.load(shared_path, streams, mesh=mesh)["own"], {"at": [rank, torch.ones(rank)]})
    assert draw() == expected
    assert ckpt.Checkpoint(shared_path).values(rank=1)["own"]["at"][0] == 1

    with pytest.warns(UserWarning, match="differs between the 2 ranks"):
        alone = ckpt.load(shared_path, {"random": ckpt.RandomState()}, mesh=None)
    assert_same(alone, {"alike": torch.ones(2)})
    assert set(alone.missing) == {"own", "random"}
    with (
        pytest.raises(pc.CheckpointError, match="generator differs"),
        pytest.warns(UserWarning, match="not loaded"),
    ):
        ckpt.load(shared_path, streams, mesh=None)


@pytest.mark.parametrize(
    "algorithm",
    [
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.Adam(p, lr=torch.tensor(0.1), amsgrad=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        torch.optim.NAdam,
    ],
)
def test_torchs_optimizers_and_schedulers_go_on_bit_for_bit(tmp_path, algorithm):
    def run():
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        model.scale, model.unused = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(2))
        optimizer, schedules = algorithm(model.parameters()), torch.optim.lr_scheduler
        parts = [schedules.LinearLR(optimizer), schedules.MultiStepLR(optimizer, [1, 1])]
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": schedules.SequentialLR(optimizer, parts, [2]),
        }

    def step(model, optimizer, scheduler):
        (model.scale * model(torch.arange(9.0).view(3, 3)).exp()).sum().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return [model.state_dict(), optimizer.state_dict()["state"], float(optimizer.param_groups[0]["lr"])]

    saved, resumed = run(), run()
    step(**saved)
    ckpt.save(tmp_path, saved, mesh=None)
    ckpt.load(tmp_path, resumed, mesh=None)
    for _ in range(3):
        assert_same(step(**resumed), step(**saved))


def test_a_modules_extra_state_comes_back(tmp_path):
    class Counting(nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    saved, loaded = nn.Sequential(Counting(1, 1)), nn.Sequential(Counting(1, 1))
    saved[0].extra = {"seen": torch.arange(3)}
    ckpt.save(tmp_path, {"model": saved}, mesh=None)
    ckpt.load(tmp_path, {"model": loaded}, mesh=None)
    assert_same(loaded[0].extra, saved[0].extra)


@pytest.mark.gpu
def test_an_objects_tensors_come_back_on_its_device(tmp_path):
    class Average:
        def __init__(self):
            self.values = torch.rand(3, device="cuda")

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    saved, loaded = ({"shared": Average(), "own": ckpt.PerRank(Average())} for _ in range(2))
    ckpt.save(tmp_path, saved, mesh=None)
    ckpt.load(tmp_path, loaded, mesh=None)
    assert_same(loaded["shared"].values, saved["shared"].values)
    assert_same(loaded["own"].value.values, saved["own"].value.values)
