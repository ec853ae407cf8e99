"""What a kernel is asked to do, and the form of its answers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from parallel_core._devices import host_list
from parallel_core._weights.randomness import derive_key
from parallel_core.attention.blocks import Block, Rows, Run


class WeightDropout(NamedTuple):
    """Dropout on attention weights. It has `token_keys`, or else `stream`.

    Attributes:
        p: The probability of dropping a weight.
        key: That of the dropout site, from the seed and the site's name.
        first_head: The index of this rank's first head among all.
        token_keys: `[queries]`. The mask is then that of one process, which only the reference kernel can draw.
        stream: Integers on the host that tell this call from every other of the site, for a fused kernel's seed.
        rank: Tells apart the ranks whose streams are equal and whose data are not.
    """

    p: float
    key: int
    first_head: int
    token_keys: Tensor | None
    stream: Tensor | None
    rank: int

    def seed(self, block: Block, part: int = 0) -> int:
        """A seed for one call of a kernel. A recomputation, and backward, get the same."""
        stream = None if self.stream is None else host_list(self.stream)
        return derive_key(self.key, f"{stream}/{self.rank}/{self.first_head}/{block.name}/{part}")


class ScoreMods(NamedTuple):
    """Changes to the scores, each off at 0. A call with any of them goes to the reference kernel alone.

    Attributes:
        softcap: Scaled scores become `softcap * tanh(score / softcap)`, before the bias is added.
    """

    softcap: float = 0.0


class Call(NamedTuple):
    """The options of the arithmetic. Who sees whom is the blocks' business.

    Attributes:
        scale: Multiplies the scores.
        mods: Further changes to them.
        explicit: The caller asks for the reference kernel.
        dropout: `None` if nothing is dropped.
        bias: Added to the scores. It broadcasts to `[sequences, heads, queries, keys]`.
        bias_grad: Whether the bias needs a gradient.
        sinks: `[heads]`: logits that take part in each softmax and have no value.
        max_logits: `[heads]`: backward raises each to the largest log-sum-exp of a query that has a gradient.
    """

    scale: float
    mods: ScoreMods
    explicit: bool
    dropout: WeightDropout | None
    bias: Tensor | None
    bias_grad: bool
    sinks: Tensor | None
    max_logits: Tensor | None = None

    @property
    def p(self) -> float:
        return 0.0 if self.dropout is None else self.dropout.p

    @property
    def fusable(self) -> bool:
        """Whether another kernel may serve. Those take a row's maximum before they scale, and divide by 1 - p."""
        return not self.explicit and not any(self.mods) and self.scale > 0 and self.p < 1


class Saved(NamedTuple):
    """What backward reads. `out` and `lse` are those of whole rows, over all their blocks, and `lse` is finite."""

    grad: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor


class Output(NamedTuple):
    """Attention of some queries over some keys: `[batch, length, heads, width]`, and its log-sum-exp.

    A query that saw no key has zeros and -inf; `finite` says that there is none. A piece that has every token may
    be `[tokens, heads, width]`, as may `Gradients`.
    """

    queries: Rows
    out: Tensor
    lse: Tensor
    finite: bool = False


class Gradients(NamedTuple):
    """What one run adds to the gradients. That of the bias is `[batch, heads, queries, keys]`."""

    run: Run
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None


class Kernel(Protocol):
    """Attention on one block. Operands are `[tokens, heads, width]`, and `lse` is `[tokens, heads]`.

    Attributes:
        name: That of its field in the device's record.
        tiled: Several of the pieces that it yields may hold one query, or one key.
    """

    name: str
    tiled: bool

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        """Whether it honours everything that the block and the call say."""
        ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> Iterator[Output]: ...

    def backward(self, saved: Saved, block: Block, call: Call) -> Iterator[Gradients]: ...
