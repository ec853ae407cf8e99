"""The gated delta rule (Yang et al. 2024), by chunks of tokens.

For each value head, with unit-length q and k, a token does this to a state S of `[key_dim, value_dim]`:

    S ← exp(g) S;    S ← S + β k (v − Sᵀk)ᵀ;    output = Sᵀq / √key_dim

A document begins where g is −∞. So no shape depends on the documents, and the host need not know them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from parallel_core.backends.matmul import first_order, no_autocast
from parallel_core.backends.vendor import fla

CHUNK = 64
_EPS = 1e-6  # Under the root of the L2 norms. The published models were trained with it.


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> Tensor:
    """The outputs, shaped and typed as `v`. Backward keeps only the arguments.

    Args:
        q: `[rows, length, key heads, key_dim]`, not yet normalised.
        k: The same.
        v: `[rows, length, value heads, value_dim]`. Consecutive value heads share a key head.
        g: `[rows, length, value heads]`, in at least fp32: the logarithm of the decay.
        beta: As `g`: the strength of each write.
        state: In generation, `[rows, value heads, key_dim, value_dim]` in the type of `g`. It is moved on in place.
    """
    with no_autocast(v.device):
        if state is not None and v.shape[1] == 1:
            return _step(q, k, v, g, beta, state)
        if fla.serves(k, v):
            return fla.delta_rule(q, k, v, g, beta, state)
        if state is not None or not torch.is_grad_enabled():
            return _chunked(q, k, v, g, beta, state)
        # The fp32 intermediates take over ten times the memory of 16-bit arguments.
        return checkpoint(_chunked, q, k, v, g, beta, None, use_reentrant=False, preserve_rng_state=False)


def _unit(x: Tensor, length: float = 1.0) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True).add(_EPS).rsqrt() * length)


def _decays(g: Tensor) -> Tensor:
    """Running products down the rows. Those far below rounding become 0: subnormal numbers slow matmuls down."""
    return F.threshold(g.cumsum(-2), 2 * math.log(torch.finfo(g.dtype).eps), -math.inf).exp()


def _step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    pair = _unit(torch.stack([q[:, 0], k[:, 0]], 2).to(state.dtype))
    query, key = pair.repeat_interleave(v.shape[2] // k.shape[2], 1).split(1, 2)
    state.mul_(g[:, 0, :, None, None].exp())
    state.addcmul_(key.mT, (v[:, 0, :, None] - key @ state) * beta[:, 0, :, None, None])
    return (query @ state * k.shape[-1] ** -0.5).transpose(1, 2).to(v.dtype)


def _chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Tensor:
    """Each chunk is an affine map of the state. All that is sequential is to apply those, with one product each."""
    (rows, length, key_heads, key_dim), (value_heads, value_dim), dtype = k.shape, v.shape[2:], v.dtype
    size = CHUNK if length > CHUNK else max(length, 1)
    chunks, per_key = (length + size - 1) // size, value_heads // max(key_heads, 1)

    def cut(x: Tensor, sharing: int) -> Tensor:
        """To `[chunks, rows, key heads, sharing, size, features]`. Padding has g = β = 0, so it changes no state."""
        x = x if chunks * size == length else F.pad(x, (0, 0, 0, 0, 0, chunks * size - length))
        x = x.reshape(rows, chunks, size, key_heads, sharing, x.shape[-1]).permute(1, 0, 3, 4, 2, 5)
        return x.to(g.dtype, memory_format=torch.contiguous_format).contiguous()

    q, k, v = _unit(cut(q, 1), key_dim**-0.5), _unit(cut(k, 1)), cut(v, per_key)
    g, beta = cut(g[..., None], per_key), cut(beta[..., None], per_key)
    # Each span gets its own sum. Differences of one running sum would lose digits, and give NaN after a −∞.
    # Above the diagonal this is 1, where `reads` is 0.
    between = _decays(g.expand(*g.shape[:-1], size).tril(-1))
    from_start, to_end = _decays(g), between[..., -1:, :]

    # Each write corrects the earlier ones: `writes` turns the incoming state's errors into what is written. The
    # decays along any chain of corrections multiply to that between its ends, so they can all be applied last.
    identity, keys = torch.eye(size, dtype=g.dtype, device=g.device), k.expand(*v.shape[:-1], -1).contiguous()
    writes = torch.linalg.solve_triangular(k @ k.mT * beta, identity, upper=False, unitriangular=True)
    writes = writes * beta.mT
    reads, stores = (q @ k.mT).tril() @ writes, keys.mT @ writes

    kept = from_start[..., -1:, :]
    transitions = (stores * -kept) @ keys
    transitions.diagonal(dim1=-2, dim2=-1).add_(kept[..., 0])
    terms = (stores * to_end) @ v
    first = v.new_zeros(rows, value_heads, key_dim, value_dim) if state is None else state
    states = _Scan.apply(transitions.flatten(1, 3), terms.flatten(1, 3), first.flatten(0, 1))
    if state is not None:
        state.copy_(states[-1].view(state.shape))

    queries = (q - reads @ keys) * from_start
    out = torch.baddbmm((reads * between @ v).flatten(0, 3), queries.flatten(0, 3), states[:-1].flatten(0, 1))
    out = out.view(chunks, rows, value_heads, size, value_dim).permute(1, 0, 3, 2, 4)
    return out.to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)[:, :length]


def _scan(transitions: Tensor, terms: Tensor, first: Tensor, reverse: bool) -> Tensor:
    """`first` and each `transitions[n] @ previous + terms[n]`. With `reverse`, they run from the end."""
    states = torch.cat([terms, first[None]] if reverse else [first[None], terms]).contiguous()
    order, matrices = (list(x.unbind())[:: -1 if reverse else 1] for x in (states, transitions))
    for matrix, before, after in zip(matrices, order, order[1:], strict=False):
        after.baddbmm_(matrix, before)
    return states


# The compiler would unroll the loop, and compile again for each length.
_opaque_scan = torch.library.custom_op("parallel_core::delta_scan", _scan, mutates_args=())
_opaque_scan.register_fake(lambda _, terms, first, reverse: terms.new_empty(terms.shape[0] + 1, *first.shape))


class _Scan(torch.autograd.Function):
    """`_scan`, whose backward is a scan in the other direction."""

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, terms: Tensor, first: Tensor) -> Tensor:
        states = (_opaque_scan if torch.compiler.is_compiling() else _scan)(transitions, terms, first, False)
        ctx.save_for_backward(transitions, states)
        return states

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transitions, states = ctx.saved_tensors
        scan = _opaque_scan if torch.compiler.is_compiling() else _scan
        with no_autocast(grad.device):
            totals = scan(transitions.mT, grad[:-1], grad[-1], True)
            return totals[1:] @ states[:-1].mT, totals[1:], totals[0]
