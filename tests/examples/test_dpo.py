import math
import re
import runpy
import sys

import pytest

import parallel_core as pc
from tests.harness.launch import ROOT


@pytest.mark.world(2)
def test_the_loss_falls_from_log_2_as_in_one_process(make_mesh, monkeypatch, capsys):
    def losses(mesh):
        monkeypatch.setattr(pc, "init_mesh", lambda **_: mesh)
        runpy.run_path(str(ROOT / "examples/dpo.py"))
        return [float(value) for value in re.findall(r"loss (\d\.\d+)", capsys.readouterr().out)]

    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["dpo.py", "--steps=4", "--pairs=3", "--lr=1e-2"])
    expected = losses(pc.Mesh.single())
    assert expected[0] == pytest.approx(math.log(2), abs=1e-4)
    assert expected[-1] < expected[0] - 0.02
    for mesh in (make_mesh(cp=2), make_mesh(pp=2)):
        assert mesh.world.size == 2
        assert losses(mesh) == pytest.approx([] if mesh.world.rank else expected, abs=2e-4)
