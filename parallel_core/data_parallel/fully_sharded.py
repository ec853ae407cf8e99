"""`fully_shard`: FSDP2 over the ranks that each weight's gradient is summed over."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import agreeing, fail_together, gather_values
from parallel_core.data_parallel import validation
from parallel_core.data_parallel.copies import LayoutSurvey
from parallel_core.data_parallel.units import Plan, plan_units
from parallel_core.errors import ConfigError

M = TypeVar("M", bound=nn.Module)


def fully_shard(
    model: M,
    *,
    mesh: Mesh | None,
    replicas: int = 1,
    reshard_after_forward: bool | None = None,
    param_dtype: torch.dtype | None = None,
    cpu_offload: bool = False,
    units: Iterable[nn.Module] | None = None,
) -> M:
    """Collective. Shard a module's weights, and so their gradients and optimizer state, over the data ranks.

    It applies FSDP2 in place and returns `model`: over `mesh.expert_dp` for experts, and over `mesh.dp_cp` for
    the rest. After backward, or `pipeline.step`, each shard's gradient is the sum over those ranks. Make a plain
    optimizer afterwards, and clip with `clip_grad_norm_`.

    A 16-bit model still computes in its own type. Its trained shards become fp32, as do their gradients' sums.

    Args:
        model: Any module or `Pipeline`, which may be on the meta device.
        mesh: Its layout.
        replicas: For hybrid sharding: how many runs of consecutive data ranks each hold a whole set of shards.
            Experts have the largest number that divides both this and `mesh.expert_dp.size`.
        reshard_after_forward: With `True`, each layer's weights are freed after its forward and gathered again for
            backward, and each microbatch's gradients are reduced. With `False` they stay until backward; a
            pipeline then gathers and reduces once a step. By default, `True` at pp=1 and `False` above.
        param_dtype: The type in which weights are gathered and compute, if not their own. Inputs are not cast.
        cpu_offload: Keep the shards and their gradients in the host's memory, where the optimizer then steps.
        units: The submodules whose weights are gathered as each is called. By default, the members of the
            outermost lists of layers. The rest is gathered when `model` is called.
    """
    mesh = validation.mesh_or_single(mesh, model)
    plan = agreed_plan(
        model,
        mesh,
        replicas=replicas,
        reshard_after_forward=reshard_after_forward,
        param_dtype=param_dtype,
        cpu_offload=cpu_offload,
        units=units,
    )
    if mesh.dp_cp.process_group is not None:
        from parallel_core.data_parallel.fsdp2 import Fsdp2  # torch takes a second to import FSDP2.

        Fsdp2(plan, mesh)
    elif cpu_offload or any(unit.gathered_dtype for unit in plan.units):
        raise ConfigError(
            "FSDP2 needs a process group for cpu_offload, param_dtype and the master weights of a 16-bit model, "
            "but the mesh has none. Start with torchrun, even for one rank, or use DistributedOptimizer."
        )
    return model


def agreed_plan(model: nn.Module, mesh: Mesh, **options: Any) -> Plan:
    """Collective. Check the model and the options on all ranks, and make the ranks' copies of its weights equal."""
    with agreeing(mesh.world, advice="Give fully_shard the same options on all ranks.") as facts:
        plan = plan_units(model, mesh, **options)
        facts |= {name: repr(value) for name, value in options.items() if name != "units"}
        names = {part: name for name, part in plan.units[-1].module.named_modules()}
        facts[f"the units of pipeline rank {mesh.pp.rank}"] = [names[unit.module] for unit in plan.units]
    survey = LayoutSurvey(model, mesh)
    trained = [each for each in survey.placements if each.held.tensor.requires_grad]
    validation.check_stages(model, mesh)
    with fail_together(mesh.world):
        validation.check_context(model, mesh)
        validation.check_experts(model, trained, mesh)
    survey.compare_data_ranks({each.held.tensor for each in trained})
    if not any(gather_values(any(each.held.tensor.is_meta for each in survey.placements), mesh.world)):
        survey.equalize(mesh.device)
    return plan
