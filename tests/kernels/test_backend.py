"""The choice of back end, the cost of the import, and the errors for bad input."""

import os
import subprocess
import sys

import pytest
import torch

import parallel_kernels as kernels
from parallel_kernels.errors import ConfigError, InputError

_FRESH_PROCESS = """
import sys, torch
import parallel_kernels as kernels
assert not {"triton", "torch._dynamo"} & set(sys.modules)
x = torch.randn(3, 20)
assert kernels.backend_for(x) == "triton" and kernels.backend_for(x.double()) == "torch"
torch.testing.assert_close(kernels.rms_norm(x, None, 0.1), torch.nn.functional.rms_norm(x, [20], eps=0.1))
assert "parallel_kernels._triton.norms" in sys.modules
"""


def test_triton_is_imported_on_first_use_and_obeys_its_variable():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-W", "error", "-c", _FRESH_PROCESS], env=environment, check=True)


def test_a_block_overrides_the_variable(monkeypatch):
    pytest.importorskip("triton")
    x = torch.ones(2)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PARALLEL_KERNELS_BACKEND", "triton")
    with kernels.use_backend("torch"):
        assert kernels.backend_for(x) == "torch"
    with pytest.raises(ConfigError, match="TRITON_INTERPRET"):
        kernels.swiglu(x)
    monkeypatch.setenv("PARALLEL_KERNELS_BACKEND", "cuda")
    with pytest.raises(ConfigError, match="PARALLEL_KERNELS_BACKEND='cuda'"):
        kernels.swiglu(x)


X, IDS, HEADS = torch.ones(2, 3), torch.tensor([0, 1]), torch.ones(2, 1, 4)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (InputError, r"weight has shape \[4\].*\[3\]", lambda: kernels.rms_norm(X, torch.ones(4), 0.1)),
        (InputError, "x has dtype torch.int64", lambda: kernels.rms_norm(IDS, None, 0.1)),
        (InputError, "bias is on meta", lambda: kernels.bias_gelu(X, torch.ones(3, device="meta"))),
        (ConfigError, "eps is -1", lambda: kernels.layer_norm(X, None, None, -1)),
        (InputError, "odd width 3", lambda: kernels.swiglu(X)),
        (ConfigError, "approximate='fast'", lambda: kernels.geglu(X, X, approximate="fast")),
        (InputError, "cos has 3 angles", lambda: kernels.rope(HEADS, HEADS, HEADS, X, X)),
        (ConfigError, "p is 1.5", lambda: kernels.dropout(X, 1.5, IDS, key=0)),
        (ConfigError, "key is", lambda: kernels.dropout(X, 0.5, IDS, key=2**63)),
        (InputError, "must broadcast to", lambda: kernels.dropout(X.T, 0.5, IDS, key=0)),
        (InputError, "mask has dtype", lambda: kernels.masked_softmax(X, X)),
        (InputError, r"holds 3 at index \[1\].*0 to 2", lambda: kernels.cross_entropy(X, IDS + 2)),
        (InputError, "holds -1", lambda: kernels.linear_cross_entropy(X, X, IDS - 1)),
        (ConfigError, "reduction='avg'", lambda: kernels.cross_entropy(X, IDS, reduction="avg")),
        (
            InputError,
            "do not fit",
            lambda: kernels.cross_entropy(X, IDS, shard=kernels.VocabShard(2, 4, None)),
        ),
        (
            InputError,
            "gather returned",
            lambda: kernels.cross_entropy(X, IDS, shard=kernels.VocabShard(0, 3, torch.clone)),
        ),
        (InputError, "autocast", lambda: kernels.linear_cross_entropy(X, X.half(), IDS)),
        (ConfigError, "chunk_size is 0", lambda: kernels.linear_cross_entropy(X, X, IDS, chunk_size=0)),
    ],
)
def test_bad_input_gets_a_clear_error(error, message, call):
    with pytest.raises(error, match=message):
        call()
