"""The kernels, and the choice among them. Every call of torch's private attention operators is in this folder."""

from __future__ import annotations

from torch import Tensor

from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call, Kernel
from parallel_core.attention.kernels.cpu import Cpu
from parallel_core.attention.kernels.cudnn import Cudnn
from parallel_core.attention.kernels.efficient import Efficient
from parallel_core.attention.kernels.flash import Flash
from parallel_core.attention.kernels.reference import Reference

_FLASH = Flash()
_FASTEST_FIRST: tuple[Kernel, ...] = (Cudnn(), _FLASH, Cpu(), Efficient(), Reference())


def choose(q: Tensor, v: Tensor, block: Block, call: Call) -> Kernel:
    """The fastest kernel that honours every option. With dropout, both directions must get the same one."""
    candidates = _FASTEST_FIRST if call.fusable else _FASTEST_FIRST[-1:]
    return next(kernel for kernel in candidates if kernel.supports(q, v, block, call))


def takes_any_lengths(q: Tensor, v: Tensor, call: Call) -> bool:
    """Whether sequences of different lengths will be one call, and not a call each."""
    return call.fusable and _FLASH.takes(q, v, call)
