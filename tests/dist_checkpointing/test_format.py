import re
from pathlib import Path

import pytest
import torch

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from tests.dist_checkpointing.runs import assert_same
from tests.dist_checkpointing.version_1 import VALUES, WEIGHTS, build
from tests.harness.launch import ROOT

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.mark.world(1, 2)
@pytest.mark.filterwarnings("ignore:own is not loaded")
def test_version_1_loads(mesh):
    state = build(mesh)
    values = ckpt.load(VERSION_1, state, mesh=mesh)
    assert {key: values[key] for key in VALUES} == VALUES
    assert_same(values["alike"], torch.ones(2))
    assert mesh.world.size == 1 or values["own"][0] == mesh.world.rank
    assert_same(pc.full_state_dict(state["model"]), WEIGHTS)
    assert (state["model"][1].key, state["model"][1].calls) == (-12345, 7)
    assert state["scheduler"].last_epoch == 1
    assert state["optimizer"].param_groups[0]["lr"] == 2**-13
    # Each gradient was its weight, so Adam moved every master by the rate, which bf16 can't show.
    for parameter, held in state["optimizer"].parameter_states().items():
        weight = parameter.detach().float().flatten()
        assert_same(dict(held.moments), {"exp_avg": weight / 2, "exp_avg_sq": weight**2 / 4})
        assert_same(held.master, weight - 2**-12 * weight.sign())
        assert held.scalars["step"] == 1


def test_the_reader_in_the_specification_reads_what_ours_does(tmp_path):
    page = (ROOT / "docs" / "checkpoint-format.md").read_text()
    namespace = {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1], namespace)
    ckpt.save(tmp_path, {"blocks": torch.randn(300, 1000).t()}, mesh=None)
    for folder in (VERSION_1, tmp_path):
        stored = ckpt.Checkpoint(folder)
        stored.verify()
        for name in stored.tensors:
            assert_same(namespace["read_tensor"](folder, name), stored.read(name))
