"""Each test of another package runs twice: on a stand-in, and on the real package where that imports."""

from types import SimpleNamespace

import pytest

from tests.backends import stand_ins

_KINDS = ["stand-in", pytest.param("real", marks=pytest.mark.gpu)]


@pytest.fixture(params=_KINDS)
def te(request, monkeypatch):
    """The device to use, and the module of recipes."""
    if request.param == "stand-in":
        stand_ins.install_transformer_engine(monkeypatch)
        return SimpleNamespace(device="cpu", recipes=stand_ins)
    pytest.importorskip("transformer_engine.pytorch")
    return SimpleNamespace(device="cuda", recipes=pytest.importorskip("transformer_engine.common.recipe"))


@pytest.fixture(params=_KINDS)
def apex(request, monkeypatch):
    """The device to use."""
    if request.param == "stand-in":
        stand_ins.install_apex(monkeypatch)
        return "cpu"
    pytest.importorskip("fused_layer_norm_cuda")
    return "cuda"
