"""Muon as an update rule. Its element-wise parts are passes of the SGD and Adam kernels, over flat shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core._geometry.regions import Shape
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.fused_update import ADAM_MOMENTS, SGD_MOMENTS, FusedUpdate
from parallel_core.data_parallel.matrix_exchange import MatrixExchange
from parallel_core.data_parallel.muon import RATE_FACTORS, Muon, orthogonalize, takes_muon
from parallel_core.data_parallel.torch_update import Make
from parallel_core.data_parallel.update import Groups
from parallel_kernels import optimizers as kernels


class MuonUpdate(FusedUpdate):
    """A bucket holds either matrices or AdamW's parameters. Every rank must step, even one with no bucket."""

    optimizer: Muon
    whole_matrices = False  # It is given flat shares, and has the exchange put them together.

    def __init__(
        self, make: Make, groups: Groups, buckets: Sequence[Bucket], exchange: MatrixExchange
    ) -> None:
        super().__init__(make, groups, buckets, exchange.device)
        self._exchange = exchange
        self._matrices = dict.fromkeys(flat for flat, view in self._rows if takes_muon(view.placement.held))

    def serves(self) -> bool:
        return True

    def _state_names(self, row: int) -> tuple[str, ...]:
        return SGD_MOMENTS if self._rows[row][0] in self._matrices else ("step", *ADAM_MOMENTS)

    def _columns(self, group: Mapping[str, Any]) -> tuple[Any, ...]:
        adamw = group["lr"], group["weight_decay"], False, *group["adamw_betas"], group["adamw_eps"], True
        return *adamw, group["momentum"], group["nesterov"]

    def _launch(self, rows: Sequence[int], settings: Tensor, grad_scale: Tensor, active: Tensor) -> None:
        self.optimizer._check_groups()
        used = dict.fromkeys(self._rows[row][0] for row in rows)
        matrices = [flat for flat in used if flat in self._matrices]
        table = kernels.adam_coefficients(settings[:, :7], self._steps.add_(active), grad_scale, active)
        self._pass(
            kernels.adam_step, ADAM_MOMENTS, table, [flat for flat in used if flat not in self._matrices]
        )

        # A step of SGD at a rate of -1 from weights of 0 gives the direction, and leaves 0 for what is skipped.
        lr, weight_decay, *_, momentum, nesterov = settings.unbind(1)
        zero = torch.zeros_like(lr)
        to_direction = torch.stack([zero - 1, zero, zero, momentum, nesterov], 1)
        table = kernels.sgd_coefficients(to_direction, grad_scale * (1 - momentum), active)
        tables = {torch.float64: table, torch.float32: table.float()}
        for flat in matrices:
            grads = flat.bucket.owned_grads
            state = torch.zeros_like(grads), None, flat.moments["momentum_buffer"]
            kernels.step_in_place(kernels.sgd_step, state, grads, tables[grads.dtype], flat.segments)
            grads.copy_(state[0])

        shared = self.optimizer._shared
        iterate = partial(
            orthogonalize, coefficients=shared["ns_coefficients"], steps=shared["ns_steps"], eps=shared["eps"]
        )
        self._exchange.apply(iterate, self._rate_factor)

        plain = torch.stack([lr, weight_decay, zero, zero, zero], 1)
        self._pass(kernels.sgd_step, (None,), kernels.sgd_coefficients(plain, zero + 1, active), matrices)

    def _rate_factor(self, view: BucketView, shape: Shape) -> float:
        group = self.optimizer.param_groups[self._groups[self._row_of[view.shard]]]
        return RATE_FACTORS[group["adjust_lr_fn"]](*shape)
