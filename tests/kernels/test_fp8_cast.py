"""The FP8 casts. They have no gradient, so they are not among `CASES`, and are compiled and counted here."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import parallel_kernels as kernels
from parallel_kernels import fp8
from parallel_kernels.backend import forced_backend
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
        assert torch.equal(columns.float(), F.pad(expected.t(), (0, -rows % 16)))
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


def decoded(values, scales, scaling):
    """The values times their scales, and the largest magnitude in FP8 of each group that shares a scale."""
    (outer, inner), values = values.shape, values.double().cpu()
    height, length = {"tensor": (outer, inner), "row": (1, inner), "block": (1, 128), "square": (128, 128)}[
        scaling
    ]
    compact = scaling == "square" and inner % 512 == 0
    scales = scales.cpu().view(1, 1) if scaling == "tensor" else scales.cpu() if compact else scales.cpu().t()
    scales = scales.repeat_interleave(outer // len(scales), 0).repeat_interleave(length, 1)
    return values * scales, scales, values.abs().view(-1, height, inner // length, length).amax((1, 3))


def assert_holds(cast, expected, scaling, flips=0.0):
    for values, scales, wanted in [(*cast[:2], expected), (*cast[2:], expected.t())]:
        found, scales, largest = decoded(values, scales, scaling)
        wanted = F.pad(
            wanted.double().cpu(), (0, found.shape[1] - wanted.shape[1], 0, len(found) - len(wanted))
        )
        different = found != (wanted / scales).float().to(E4M3).double() * scales
        assert different.double().mean() <= flips
        assert ((largest == 0) | (largest >= 128) & (largest <= 256)).all()


def uneven(rows, width, device):
    """Rows and columns whose sizes differ by up to 2 ** 12, so that a scale in the wrong place shows."""
    sizes = 2.0 ** (torch.randint(-6, 1, (rows, 1)) + torch.randint(-3, 4, (1, width)))
    return (sizes * torch.randn(rows, width)).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("scaling", "rows", "width"),
    [("row", 70, 272), ("block", 131, 256), ("square", 256, 512), ("square", 512, 256)],
)
@torch.no_grad()
def test_each_row_block_and_square_fills_the_range_in_both_layouts(device, scaling, rows, width):
    x = uneven(rows, width, device)
    x[:128, :128] *= 64
    source = fp8.Source(x, x.dtype)
    assert_holds(fp8.cast(source, fp8.find_maxima(source, scaling), E4M3, scaling, True, True), x, scaling)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("function", ["silu", "gradient", "rms", "one_plus", "layer"])
def test_a_fused_cast_equals_the_cast_of_the_written_result(device, scaling, function):
    width = 256 if scaling == "block" else 144
    x, other, weight = (uneven(rows, width, device) for rows in (37, 37, 1))
    if function in ("silu", "gradient"):
        both, grad = torch.cat([x, other], 1).requires_grad_(), uneven(37, width, device)
        expected, source = kernels.swiglu(both), fp8.Source(both.detach(), x.dtype, "silu")
        if function == "gradient":
            expected, source = torch.autograd.grad(expected, both, grad)[0], source._replace(grad=grad)
        with torch.no_grad():
            maxima = fp8.find_maxima(source, scaling)
    else:
        affine = (weight[0], weight[0].flip(0) if function == "layer" else None)
        one_plus = function == "one_plus"
        norm = (
            kernels.add_layer_norm
            if function == "layer"
            else partial(kernels.add_rms_norm, one_plus=one_plus)
        )
        expected, total = norm(x, other, *affine[: 1 + (function == "layer")], 1e-5)
        with torch.no_grad():
            maxima, summed, *statistics = fp8.norm_maxima(
                forced_backend(), x, other, *affine, 1e-5, function == "layer", one_plus, x.dtype, scaling
            )
        assert torch.equal(summed, total)
        source = fp8.Source(
            summed, x.dtype, "one_plus_norm" if one_plus else "norm", None, *statistics, *affine
        )
    with torch.no_grad():
        cast = fp8.cast(source, maxima, E4M3, scaling, True, True)
    # A GPU's compiler may contract two kernels' multiplies and adds differently.
    assert_holds(cast, expected.detach(), scaling, flips=1e-3 if device == "cuda" else 0)


@pytest.mark.parametrize(("scaling", "spoiled"), [("row", 1), ("block", 1), ("square", 128)])
@torch.no_grad()
def test_an_infinity_spoils_only_the_scales_of_its_own_group(device, scaling, spoiled):
    x = torch.ones(256, 128, device=device)
    x[130, 7] = torch.inf
    source = fp8.Source(x, x.dtype)
    cast = fp8.cast(source, fp8.find_maxima(source, scaling), E4M3, scaling, True, True)
    assert cast.scales.isnan().sum() == cast.column_scales.isnan().sum() == spoiled
    assert cast.scales[0, 130].isnan()
    assert cast.column_scales[-1, 7].isnan()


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


@pytest.mark.parametrize(("target", "scaling"), [("sm_90", "row"), ("sm_90", "block"), ("sm_100", "tensor")])
@torch.no_grad()
def test_the_fused_casts_compile_with_wide_accesses_and_no_spills(target, scaling, tmp_path):
    from tests.kernels.test_gpu_targets import TARGETS, compiling, spilled_bytes

    x = torch.empty(8192, fp8.WIDEST_NORM, dtype=torch.bfloat16, device="meta")
    dtype = TARGETS[target][1].fp8[0]
    with compiling(target) as compiled:
        maxima, _, *statistics = fp8.norm_maxima(
            "triton", x, x, x[0], x[0], 1e-5, True, True, x.dtype, scaling
        )
        fp8.cast(
            fp8.Source(x, x.dtype, "one_plus_norm", None, *statistics, x[0], x[0]),
            maxima,
            dtype,
            scaling,
            True,
            True,
        )
        source = fp8.Source(x, x.dtype, "silu", x[:, :4096])
        fp8.cast(source, fp8.find_maxima(source, scaling), dtype, scaling, True, True)
        if scaling == "block":
            fp8.cast(fp8.Source(x, x.dtype), None, dtype, "square", True, True)
    assert len(compiled) == 4
    for kernel in compiled:
        assert kernel.metadata.shared <= TARGETS[target][2]
        if target == "sm_90":
            assert spilled_bytes(kernel, tmp_path) == 0
            assert not re.search(r"(ld|st)\.global\.b(8|16)", kernel.asm["ptx"])


def test_it_reads_twice_and_writes_each_layout_once():
    pytest.importorskip("triton")
    from benchmarks.kernel_traffic import cast_ratio

    assert 1 <= cast_ratio(256) <= 1.001
