"""The parameters that an optimizer trains: how it takes them into buckets, steps them and hands them back."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import agreeing, fail_together
from parallel_core.data_parallel import takeover, validation
from parallel_core.data_parallel.autocast import AutocastWatch
from parallel_core.data_parallel.buckets import Bucket, make_buckets, reattach
from parallel_core.data_parallel.copies import LayoutSurvey
from parallel_core.data_parallel.grad_edits import StepEdits
from parallel_core.data_parallel.matrix_exchange import MatrixExchange
from parallel_core.data_parallel.muon import Muon, is_muon, takes_muon
from parallel_core.data_parallel.norms import CountedShare
from parallel_core.data_parallel.param_gather import wait_param_gather
from parallel_core.data_parallel.qk_clip import QKClip
from parallel_core.data_parallel.reduction import Reducer
from parallel_core.data_parallel.shards import ShardedState, make_update
from parallel_core.data_parallel.update import Groups
from parallel_core.errors import ConfigError


class TrainedParameters:
    """It has none until `take`, and hands them back to autograd at `close` or when it is dropped.

    Attributes:
        buckets: In the order in which forward needs them.
        counted: The part of each that counts towards the norm.
        frozen: The parameters that a group lists, and that needed no gradient when it was taken.
    """

    sharded: ShardedState

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        rule: Callable[..., torch.optim.Optimizer],
        options: dict[str, Any],
        *,
        shard_state: bool,
        bucket_bytes: int,
    ) -> None:
        self.model, self._mesh, self._rule, self._options = model, mesh, rule, options
        self.shard_state, self.bucket_bytes = shard_state, bucket_bytes
        self.reducer, self.autocast = Reducer(), AutocastWatch(mesh.device)
        self.edits = StepEdits(distributed=mesh.world.size > 1)
        self.buckets: list[Bucket] = []
        self.counted: list[CountedShare] = []
        self.frozen: list[ShardedTensorInfo] = []
        self._known: set[Tensor] = set()
        self._clips: list[QKClip] = []  # One at most, in a list that outlives this object.
        self.close = weakref.finalize(self, _hand_back, self.reducer, self.autocast, self._clips)
        self.close.atexit = False

    def take(self, groups: Groups, compare: Callable[[ShardedState], None]) -> None:
        """Collective. Train `groups`, with new buckets for the parameters that have none.

        Whatever is refused, here or by `compare`, is refused before anything changes.
        """
        model, mesh, shard_state = self.model, self._mesh, self.shard_state
        survey = LayoutSurvey(model, mesh)
        validation.check_stages(model, mesh)
        with fail_together(mesh.world):
            chosen = [parameter for group in groups for parameter in group["params"]]
            validation.check_model(model, survey.placements, chosen)
            validation.check_context(model, mesh)
            taken = {view.parameter for view in self.reducer.views}
            trained = taken | {parameter for parameter in chosen if parameter.requires_grad}
            placements = [each for each in survey.placements if each.held.tensor in trained]
            validation.check_no_shared_memory(placements)
            validation.check_experts(model, placements, mesh)
            validation.check_optimizer(self._rule, placements, shard_state=shard_state)
            fresh = trained - taken
            new = {at: each for at, each in enumerate(survey.placements) if each.held.tensor in fresh}
            matrices = {
                each.held.tensor for each in placements if is_muon(self._rule) and takes_muon(each.held)
            }
            added = make_buckets(
                new, self.edits, limit=self.bucket_bytes, sharded=shard_state, apart=matrices
            )
            buckets = sorted(self.buckets + added, key=lambda bucket: bucket.position)
            exchange = MatrixExchange(mesh, buckets)
            make = partial(make_update, self._rule, self._options, buckets, exchange)
            sharded = ShardedState(make, groups, buckets)
            validation.check_update(sharded.update, placements, shard_state=shard_state)
        survey.compare_data_ranks(trained)
        compare(sharded)
        clips = []
        if isinstance(muon := sharded.inner, Muon):
            with agreeing(mesh.world, advice="Give all ranks the same settings.") as facts:
                facts |= muon._shared
            exchange.plan()
            if (limit := muon._shared["qk_clip"]) is not None:
                clips.append(QKClip(model, sharded, mesh, limit))

        earlier = takeover.close_earlier(fresh)
        survey.equalize(mesh.device)
        self.reducer.add(added)
        for bucket in added:
            bucket.refresh_masters()
            for view in bucket.views:
                view.close_optimizer, view.on_hold = self.close, self.autocast.look
        takeover.carry_masters(earlier, added)
        if taken:
            sharded.inherit(self.sharded)
        self.sharded, self.buckets, self._clips[:] = sharded, buckets, clips
        for clip in clips:
            clip.attach()
        self.counted = [CountedShare(bucket) for bucket in buckets]
        frozen = set(chosen) - trained
        self.frozen = [each.held for each in survey.placements if each.held.tensor in frozen]
        self._known = {each.held.tensor for each in survey.placements}

    def update(self, grad_scale: Tensor, skip: Tensor) -> None:
        """Run the update rule on this rank's shards, and start to gather the new weights."""
        if not self.sharded.fused:
            self.refresh_masters()
        used = [view.parameter for view in self.reducer.views if view.used]
        shards = [self.sharded.shards[parameter] for parameter in used]
        self.sharded.update.step(shards, grad_scale=grad_scale, skip=skip)
        for clip in self._clips:
            clip.apply(skip)
        # The parameters change through the buckets, which autograd and caches of weights would not notice.
        torch.autograd.graph.increment_version(used)
        for bucket in self.buckets:
            bucket.start_gather()

    def zero_grad(self, *, set_to_none: bool) -> None:
        self.require_open()
        views = [] if set_to_none else self.reducer.views
        kept = [view for view in views if view.used or view.parameter.grad is not None]
        self.reducer.discard()
        self.forget_round()
        for view in kept:
            view.buffer()
        for held in self.frozen:
            held.tensor.grad = None

    def forget_round(self) -> None:
        """Forget what was noted of the gradients, once they are used up or discarded."""
        self.edits.reset()
        for clip in self._clips:
            clip.reset()

    def has_gradients(self) -> bool:
        return any(view.parameter.grad is not None for view in self.reducer.views)

    def find_replaced(self) -> ConfigError | None:
        """It walks the whole model, so it is for the steps that are checked."""
        return validation.find_replaced(
            self.model, self._known, [view.placement for view in self.reducer.views]
        )

    def adopt_values(self, *, saving: bool) -> None:
        """Take in whatever the caller has assigned to the parameters' `.data`."""
        self.require_open()
        self.synchronize()
        displaced = [view for view in self.reducer.views if view.is_displaced()]
        # EMA code may assign averaged weights to `.data` just for a save. Adopting them would lose the real ones.
        if not saving:
            reattach(displaced)

    def refresh_masters(self) -> None:
        for bucket in self.buckets:
            bucket.refresh_masters()

    def synchronize(self) -> None:
        for bucket in self.buckets:
            wait_param_gather(bucket)

    def require_open(self) -> None:
        if not self.close.alive:
            raise ConfigError(
                "This optimizer was closed, or a newer DistributedOptimizer has taken its parameters. Use that one. "
                "Applying or merging adapters also closes it: make a new one afterwards."
            )


def _hand_back(reducer: Reducer, autocast: AutocastWatch, clips: list[QKClip]) -> None:
    autocast.unhook()
    for clip in clips:
        clip.detach()
    for bucket in reducer.buckets:
        wait_param_gather(bucket)
    reducer.close()
