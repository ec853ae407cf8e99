"""`to_fp8`. It has no gradient, so it is not among `CASES`, and its compilation and traffic are checked here."""

import re

import pytest
import torch

import parallel_kernels as kernels
from parallel_kernels.errors import InputError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def device(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return device


@pytest.mark.parametrize(("dtype", "top"), [(E4M3, 256), (E5M2, 32_768)])
@pytest.mark.parametrize(
    ("rows", "width", "size", "source"),
    [(1, 1, 1.0, torch.float16), (131, 140, 1e-20, torch.bfloat16), (16, 50, 1e30, torch.float32)],
)
def test_both_layouts_hold_the_rounded_values(device, dtype, top, rows, width, size, source):
    wide = (size * torch.randn(rows, 2 * width, device=device)).to(source)
    for x in (wide[:, :width], wide[:, ::2]):
        values, columns, scale = kernels.to_fp8(x, dtype, transposed=True)
        assert top / 2 <= x.abs().max().double() / scale < top
        assert torch.frexp(scale).mantissa == 0.5
        expected = (x.double() / scale).float().to(dtype).float()
        assert torch.equal(values.float(), expected)
        assert torch.equal(columns.float(), torch.nn.functional.pad(expected.t(), (0, -rows % 16)))
        absent, alone, _ = kernels.to_fp8(x, dtype, plain=False, transposed=True)
        assert absent is None
        assert torch.equal(alone.float(), columns.float())


@pytest.mark.parametrize("odd", [0.0, 1e-44, -3e38, torch.inf, torch.nan])
def test_the_scale_is_nan_only_if_an_element_is_not_finite(device, odd):
    x = torch.zeros(3, 5, device=device)
    x[1, 2] = odd
    values, _, scale = kernels.to_fp8(x, E4M3)
    assert (values.float() * scale).isfinite().all() == x.isfinite().all()
    assert kernels.to_fp8(x[:0], E4M3, transposed=True)[1].shape == (5, 0)


def test_the_fnuz_types_stay_in_their_smaller_range():
    x = torch.tensor([[1.999, -1.0]])
    for dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        values, _, scale = kernels.to_fp8(x, dtype)
        assert (values.float() * scale).tolist() == [[2, -1]]


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="Pass a matrix"):
        kernels.to_fp8(torch.ones(3), E4M3)
    with pytest.raises(InputError, match="Use one of"):
        kernels.to_fp8(torch.ones(3, 3), torch.int8)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm_90", E4M3),
        ("sm_90", E5M2),
        ("sm_100", E4M3),
        ("gfx942", torch.float8_e4m3fnuz),
        ("gfx942", torch.float8_e5m2fnuz),
    ],
)
def test_it_compiles_with_wide_accesses_and_no_spills(target, dtype, tmp_path):
    from tests.kernels.test_gpu_targets import TARGETS, compiling, spilled_bytes

    with compiling(target) as compiled:
        kernels.to_fp8(torch.empty(8192, 4096, dtype=torch.bfloat16, device="meta"), dtype, transposed=True)
    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.metadata.shared <= TARGETS[target][2]
        if target == "sm_90":
            assert spilled_bytes(kernel, tmp_path) == 0
            assert not re.search(r"(ld|st)\.global\.b(8|16)", kernel.asm["ptx"])


def test_it_reads_twice_and_writes_each_layout_once():
    pytest.importorskip("triton")
    from benchmarks.kernel_traffic import cast_ratio

    assert 1 <= cast_ratio(256) <= 1.001
