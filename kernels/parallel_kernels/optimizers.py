"""The steps of Adam and SGD in one pass over flat buffers, each of which holds many parameters.

A pass adopts weights that were edited from outside, scales the gradient, updates the moments and the master
weights, and rounds those into the 16-bit weights. All that differs between parameters or between steps is in one
row of coefficients on the device, so no launch depends on a setting or on whether the step is skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.dispatch import Kernel

ALIGNMENT = 16  # Elements. A segment begins and ends at a multiple of this, which gives a GPU wide loads.
TILE = 2048


class Segments(NamedTuple):
    """Where the parameters lie in a flat buffer.

    Attributes:
        table: For each one that has elements: its first tile, its start and stop in units of `ALIGNMENT`, and
            its row of the coefficients. It is on the buffer's device.
        host_table: The same on the host.
        tiles: How many tiles there are. None crosses from one parameter to the next.
    """

    table: Tensor
    host_table: Tensor
    tiles: int

    @classmethod
    def of(cls, spans: Sequence[range], first_row: int, device: torch.device) -> "Segments":
        """Aligned spans that take consecutive rows of the coefficients."""
        rows, tiles = [], 0
        for row, span in enumerate(spans, first_row):
            if span:
                rows.append([tiles, span.start // ALIGNMENT, span.stop // ALIGNMENT, row])
                tiles += -(-len(span) // TILE)
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        return cls(table.to(device), table, tiles)


def _coefficients(active: Tensor, zero_if_idle: list[Tensor], one_if_idle: list[Tensor]) -> Tensor:
    """A row begins with `active`. Where that is false, the rest makes the arithmetic change nothing."""
    active = active[:, None]
    zeroed, ones = torch.stack(zero_if_idle, 1), torch.stack(one_if_idle, 1)
    return torch.cat([active.to(ones.dtype), torch.where(active, zeroed, 0), torch.where(active, ones, 1)], 1)


def adam_coefficients(settings: Tensor, steps: Tensor, grad_scale: Tensor, active: Tensor) -> Tensor:
    """The rows for `adam_step`.

    Args:
        settings: In float64, for each parameter: `lr`, `weight_decay`, `maximize`, the two `betas`, `eps` and
            `decoupled_weight_decay`.
        steps: Each parameter's count of steps, with this one.
        grad_scale: What to multiply all gradients by.
        active: Which parameters take the step.
    """
    lr, weight_decay, maximize, beta1, beta2, eps, decoupled = settings.unbind(1)
    shrinking = weight_decay * decoupled
    scale, penalty = grad_scale * (1 - 2 * maximize), weight_decay - shrinking
    correction = (
        1 - beta2**steps
    ).sqrt()  # It scales the rate and eps here, in place of each element's root.
    return _coefficients(
        active,
        [scale, penalty, 1 - beta1, 1 - beta2, lr * correction / (1 - beta1**steps)],
        [beta2, eps * correction, 1 - lr * shrinking],
    )


def sgd_coefficients(settings: Tensor, grad_scale: Tensor, active: Tensor) -> Tensor:
    """The rows for `sgd_step`. The settings are `lr`, `weight_decay`, `maximize`, `momentum` and `nesterov`."""
    lr, weight_decay, maximize, momentum, nesterov = settings.unbind(1)
    # With no momentum, torch neither reads nor changes a buffer that is left from earlier steps.
    buffered = (momentum != 0).to(lr.dtype)
    grad_rate = lr * (1 - buffered * (1 - nesterov))
    buffer_rate = lr * buffered * (nesterov * momentum + (1 - nesterov))
    return _coefficients(
        active,
        [grad_scale * (1 - 2 * maximize), weight_decay, buffered, grad_rate, buffer_rate],
        [momentum + (1 - buffered)],
    )


def step_in_place(
    kernel: Kernel, state: tuple[Tensor | None, ...], grad: Tensor, coefficients: Tensor, segments: Segments
) -> None:
    """Run `adam_step` or `sgd_step` on the caller's own state, in the order of that kernel's outputs."""
    if segments.tiles:
        kernel.fill(forced_backend(), state, grad, coefficients, *segments)


@Kernel
def adam_step(
    grad: Tensor, coefficients: Tensor, table: Tensor, host_table: Tensor, tiles: int
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The masters, their 16-bit weights if any, and the two moments. A step reads them too, so they start at 0."""
    return torch.zeros_like(grad), None, torch.zeros_like(grad), torch.zeros_like(grad)


@Kernel
def sgd_step(
    grad: Tensor, coefficients: Tensor, table: Tensor, host_table: Tensor, tiles: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The masters, their 16-bit weights if any, and the momentum buffer if any."""
    return torch.zeros_like(grad), None, torch.zeros_like(grad)
