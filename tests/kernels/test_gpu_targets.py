"""Compiles the kernels for real GPUs without one, from the launches that the public functions make.

By default sm_90 gets the widths at which the settings change most, and the other targets one width.
`make test-all` compiles every width for every target, and fp32 and fp16 for sm_90.
"""

import contextlib
import re
import subprocess
from unittest import mock

import pytest
import torch

import parallel_kernels as kernels
from parallel_kernels import optimizers
from parallel_kernels.embedding import embedding_gradient
from parallel_kernels.hardware import assume
from tests.harness.cards import record_of
from tests.harness.sampling import ALL
from tests.kernels.cases import CASES, as_tuple

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

# The target, the device as the launchers see it, and the shared memory that one program may use.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), record_of("A100"), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), record_of("H100"), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), record_of("B200"), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), record_of("MI300"), 64 * 1024),
}
WIDE_LOAD = r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\.shared\.global.*0x10"
WIDTHS = [768, 1024, 2048, 4096, 5120, 8192, 16_384]
if ALL:
    MATRIX = [(target, width, "bfloat16") for target in TARGETS for width in [*WIDTHS, 32_768]]
    MATRIX += [("sm_90", width, dtype) for dtype in ("float32", "float16") for width in (768, 8192, 16_384)]
else:
    MATRIX = [("sm_90", width, "bfloat16") for width in (768, 16_384)]
    OTHERS = [
        ("sm_90", 8192),
        ("sm_90", 32_768),
        *((target, 4096) for target in TARGETS if target != "sm_90"),
    ]
    MATRIX += [pytest.param(*each, "bfloat16", marks=pytest.mark.sampled) for each in OTHERS]


@contextlib.contextmanager
def compiling(name):
    """Yields a list that gets each kernel launched, specialised on its arguments as a real launch would be."""
    target, device, _ = TARGETS[name]
    backend, compiled = make_backend(target), []

    def run(kernel, *args, grid, warmup, **constants):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constexprs, attrs = kernel._pack_args(
            backend, constants, *bind(*args, **constants)
        )
        source = ASTSource(kernel, signature, constexprs, attrs)
        compiled.append(triton.compile(source, target=target, options=options.__dict__))

    with (
        kernels.use_backend("triton"),
        mock.patch.object(JITFunction, "run", run),
        assume(device),
        mock.patch.object(torch.cuda, "current_device", return_value=-1),
    ):
        yield compiled


def compile_launches(case, name, width, dtype):
    """Each kernel of a forward and a backward."""
    with compiling(name) as compiled:
        inputs = case.inputs(4 if case.name.startswith("linear_") else 8192, width, dtype, "meta")
        outputs = as_tuple(case.kernel(*inputs))
        torch.autograd.grad(outputs, inputs, [torch.empty_like(out) for out in outputs])
    return compiled


def spilled_bytes(kernel, folder):
    path = folder / "kernel.cubin"
    path.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return sum(int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("STACK", "LOCAL"))


@pytest.mark.parametrize(("target", "width", "dtype"), MATRIX)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiles_at_its_real_settings(case, target, width, dtype, tmp_path):
    compiled = compile_launches(case, target, width, getattr(torch, dtype))
    assert len(compiled) >= 2
    for kernel in compiled:
        assert kernel.metadata.shared <= TARGETS[target][2], kernel.name
        assert kernel.metadata.num_warps * TARGETS[target][1].warp_size <= 1024, kernel.name
        if target == "sm_90":
            assert spilled_bytes(kernel, tmp_path) == 0, kernel.name
            ptx = kernel.asm["ptx"]
            assert re.search(WIDE_LOAD, ptx), kernel.name
            # The narrow loads allowed are those of the target's logit and of the last few logits of a row.
            narrow = re.findall(r"ld\.global\.b16", ptx)
            assert len(narrow) <= 2 * kernel.name.endswith("_statistics"), kernel.name


def test_a_vocabulary_of_50257_gets_wide_loads_and_stores():
    with compiling("sm_90") as compiled:
        hidden, weight = (torch.empty(n, 768, dtype=torch.bfloat16, device="meta") for n in (64, 50_257))
        targets = torch.empty(64, dtype=torch.int64, device="meta")
        kernels.linear_cross_entropy(hidden.requires_grad_(), weight, targets).backward()
    ptx = {kernel.name: kernel.asm["ptx"] for kernel in compiled}
    for name in ("_logits_statistics", "_logits_gradient"):
        assert re.search(WIDE_LOAD, ptx[name]), name
        assert len(re.findall(r"ld\.global\.b16", ptx[name])) <= 2, name
    assert re.search(r"st\.global\.v4", ptx["_logits_gradient"])


@pytest.mark.parametrize(
    ("target", "width", "dtype"),
    [("sm_90", 2048, torch.float32), ("sm_90", 768, torch.bfloat16), ("sm_90", 1, torch.float32)]
    + [(target, 4096, torch.float32) for target in TARGETS if target != "sm_90"],
)
def test_the_embeddings_gradient_compiles(target, width, dtype, tmp_path):
    grad = torch.empty(8192, width, dtype=torch.bfloat16, device="meta")
    table = grad.new_empty(9, width, dtype=dtype)
    with compiling(target) as compiled:
        embedding_gradient.fill("triton", (table,), grad, grad[:, 0].long(), 9, -1, False)
    assert len(compiled) == 2
    for kernel in compiled if target == "sm_90" and width > 1 else ():
        assert spilled_bytes(kernel, tmp_path) == 0, kernel.name
        assert re.search(WIDE_LOAD, kernel.asm["ptx"]), kernel.name
        assert not re.search(r"ld\.global\.b16|\b(atom|red)\.", kernel.asm["ptx"]), kernel.name


def _rare_options(x):
    """The branches that `CASES` leaves out: absent operands, a partial rotation, an offset, two masks."""
    keys = torch.empty(len(x), dtype=torch.int64, device=x.device)
    x = kernels.bias_gelu(kernels.layer_norm(x, None, None, 0.1), None)
    x = kernels.masked_softmax(kernels.dropout(x, 0.1, keys, key=1, first_feature=3), x > 0, causal=True)
    table = torch.empty(x.shape[-1] // 4, device=x.device)
    q, k, v = kernels.rope(x[:, None], x[:, None], x[:, None], table, table)
    return kernels.cross_entropy((q + k + v)[:, 0], keys)


@pytest.mark.parametrize("width", [1, 50])
def test_rare_options_and_widths_compile(width):
    """Triton turns an argument of 1 into a constant, which the interpreter does not."""
    case = CASES[0]._replace(shapes=lambda rows, width: [(rows, width)], kernel=_rare_options)
    assert len(compile_launches(case, "sm_90", width, torch.float16)) == 12


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_partial_rotation_with_norms_compiles_with_wide_loads(interleaved, tmp_path):
    def turn(qkv, weight):
        table = torch.empty(16, device=qkv.device)
        options = {"norm_weights": (weight, weight), "interleaved": interleaved}
        return torch.cat(kernels.qkv_rope(qkv, table, table, heads=16, kv_heads=8, **options), -2)

    case = CASES[0]._replace(shapes=lambda rows, width: [(rows, width), (128,)], kernel=turn)
    compiled = [x for x in compile_launches(case, "sm_90", 4096, torch.bfloat16) if "rotate" in x.name]
    assert len(compiled) == 2
    for kernel in compiled:
        assert spilled_bytes(kernel, tmp_path) == 0, kernel.name
        assert re.search(WIDE_LOAD, kernel.asm["ptx"]), kernel.name
        assert "ld.global.b16" not in kernel.asm["ptx"], kernel.name


@pytest.mark.parametrize("target", TARGETS)
def test_the_optimizers_pass_compiles_with_wide_loads_and_stores(target, tmp_path):
    flat, segments = torch.empty(4096, device="meta"), optimizers.Segments.of([range(4096)], 0, "meta")
    states = [(optimizers.adam_step, flat.bfloat16(), flat, flat), (optimizers.sgd_step, flat.half(), flat)]
    if target == "sm_90":
        states += [(optimizers.adam_step, None, flat, flat), (optimizers.sgd_step, None, None)]
    with compiling(target) as compiled:
        for kernel, *state in states:
            optimizers.step_in_place(kernel, (flat, *state), flat, flat, segments)
    assert len(compiled) == len(states)
    for kernel in compiled if target == "sm_90" else ():
        ptx = kernel.asm["ptx"]
        assert (spilled_bytes(kernel, tmp_path), kernel.metadata.shared) == (0, 0)
        assert set(re.findall(r"st\.global\.(\S+)", ptx)) <= {"v4.b32", "v2.b32"}
        # The only narrow loads are of the coefficients, and of the table's 64-bit entries.
        assert len(re.findall(r"ld\.global\.b(?:16|32)", ptx)) <= 9
