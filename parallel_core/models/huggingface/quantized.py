"""Block-scaled FP8 and MXFP4 weights as lazy tensors, which decode only the box that is asked for.

MXFP4 is that of the OCP Microscaling Formats specification, 1.0.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from parallel_core.errors import CheckpointError
from parallel_core.models.families._quantization import Quantization

_Index: TypeAlias = tuple[
    Any, ...
]  # Numbers for the stacked dimensions, then a slice of rows and one of columns.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantized:
    """Like a stored tensor of `shape`. Indexing gives fp32."""

    dtype = "BF16"  # What `dtype="auto"` takes it for: the type that such weights are published beside.

    def __init__(self, key: str, values: Any, scales: Any, shape: list[int]) -> None:
        self.key, self.shape, self._values, self._scales = key, shape, values, scales


class _BlockFP8(Quantized):
    """`[..., out, in]`, times one scale for each block. The last blocks may be partial."""

    def __init__(self, values: Any, scales: Any, block: tuple[int, int]) -> None:
        super().__init__(values.key, values, scales, values.shape)
        self._block = block
        grid = [-(-size // step) for size, step in zip(values.shape[-2:], block, strict=False)]
        _require(scales, [*values.shape[:-2], *grid], ("F32", "BF16", "F16"))

    def __getitem__(self, index: _Index) -> Tensor:
        rows, columns = (
            torch.arange(span.start, span.stop, device="cpu") // step
            for span, step in zip(index[-2:], self._block, strict=True)
        )
        scales = self._scales[(*index[:-2], slice(None))].float()
        return self._values[index].float().mul_(scales[rows][:, columns])


class _MXFP4(Quantized):
    """`[..., in, out]`, stored as `[..., out, in / 32, 16]` bytes of two values, with an exponent for each 32."""

    def __init__(self, key: str, blocks: Any, scales: Any) -> None:
        *stack, out, groups = [0] * (3 - len(blocks.shape)) + blocks.shape[:-1]
        _require(blocks, [*stack, out, groups, 16], ("U8",))
        _require(scales, [*stack, out, groups], ("U8",))
        super().__init__(key, blocks, scales, [*stack, 32 * groups, out])

    def __getitem__(self, index: _Index) -> Tensor:
        *stack, inputs, outputs = index
        groups = slice(inputs.start // 32, -(-inputs.stop // 32))
        packed, exponents = self._values[(*stack, outputs, groups)], self._scales[(*stack, outputs, groups)]
        if (exponents == 255).any():
            raise CheckpointError(f"{self._scales.key} holds 255, which means NaN. The file is damaged.")
        signed = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
        pairs = torch.cartesian_prod(signed, signed).flip(1)  # For each byte: its low half comes first.
        values = pairs[packed.int()].flatten(2).mul_(torch.exp2(exponents.float() - 127)[..., None])
        skipped = 32 * groups.start
        return values.flatten(1)[:, inputs.start - skipped : inputs.stop - skipped].t()


def _require(tensor: Any, shape: list[int], dtypes: tuple[str, ...]) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise CheckpointError(
            f"{tensor.key} is {tensor.dtype} of shape {tensor.shape}, but the config's quantization_config calls "
            f"for {' or '.join(dtypes)} of shape {shape}."
        )


def dequantized(tensors: Mapping[str, Any], quantization: Quantization | None) -> dict[str, Any]:
    """A folder's tensors, with each pair of values and scales as one tensor under the weight's usual key."""
    found = dict(tensors)
    if quantization is None:
        return found
    for key, values in tensors.items():
        if quantization.method == "fp8":
            if values.dtype == "F8_E4M3" and len(values.shape) > 1 and key + "_scale_inv" in found:
                found[key] = _BlockFP8(values, found.pop(key + "_scale_inv"), quantization.block)
        elif key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in found:
            found[name] = _MXFP4(name, found.pop(key), found.pop(name + "_scales"))
    return found
