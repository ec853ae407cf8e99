"""The layout of a job: which ranks form each axis."""

from __future__ import annotations

import math
import os
import socket
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
import torch.distributed as dist

from parallel_core import _devices as devices
from parallel_core import _torch
from parallel_core.comm import side_groups, startup
from parallel_core.comm.connections import connect, raise_file_limit
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing, gather_values
from parallel_core.errors import ConfigError, LayoutError, require_positive

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_DIMENSIONS = ("pp", "dp", "cp", "tp")
_AXES = ("tp", "cp", "dp", "pp", "dp_cp", "ep", "expert_tp", "expert_dp", "world")
_GPU_BACKEND = "cpu:gloo,cuda:nccl"  # Metadata stays on the host, so reading it never stalls the device.
_TIMEOUT = 600.0


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """This rank's group on every axis, and its device. Make one with `init_mesh`.

    Ranks are ordered tp fastest, then cp, dp and pp. The ranks of one pipeline stage are also divided
    a second way, for experts: expert_tp fastest, then ep and expert_dp.

    Attributes:
        device: Where this rank computes.
        tp: Ranks that split each layer's weights, and the tokens between layers.
        cp: Ranks that split each sequence.
        dp: Ranks that take different samples.
        pp: Ranks that hold different layers.
        dp_cp: Ranks whose gradients add up to the whole batch's.
        ep: Ranks that hold different experts.
        expert_tp: Ranks that split each expert's weights.
        expert_dp: What `dp_cp` is to other weights, for the experts.
        world: Every rank of the mesh.
    """

    device: torch.device
    tp: Group
    cp: Group
    dp: Group
    pp: Group
    dp_cp: Group
    ep: Group
    expert_tp: Group
    expert_dp: Group
    world: Group

    @staticmethod
    def single(device: torch.device | str = "cpu") -> Mesh:
        """A mesh of this process alone, also inside a distributed job."""
        return Mesh(torch.device(device), **{axis: Group(name=axis) for axis in _AXES})

    @staticmethod
    def from_device_mesh(
        device_mesh: DeviceMesh, *, ep: int = 1, expert_tp: int = 1, timeout: float | timedelta = _TIMEOUT
    ) -> Mesh:
        """Adopt the layout of a torch `DeviceMesh` whose dimensions are named from pp, dp, cp and tp.

        It must span the whole job, and every rank must call this. The options are those of `init_mesh`.
        """
        names = device_mesh.mesh_dim_names
        if names is None or not set(names) <= set(_DIMENSIONS):
            raise LayoutError(
                f"The DeviceMesh's dimensions are named {names}. Name each one of {', '.join(_DIMENSIONS)}; "
                "experts are laid out by this call's ep= and expert_tp=."
            )
        grid = device_mesh.mesh.numpy()
        if grid.size != dist.get_world_size():
            raise LayoutError(
                f"The DeviceMesh has {grid.size} of the job's {dist.get_world_size()} ranks. Pass the whole "
                "mesh, or hand one dimension of it to a layer as group=."
            )
        if any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim)):
            raise LayoutError(
                "Ranks must ascend along each dimension of the DeviceMesh, as torch's groups do."
            )
        sizes = dict(zip(names, grid.shape, strict=True))
        order = [names.index(name) for name in _DIMENSIONS if name in names]
        grid = grid.transpose(order).reshape([sizes.get(name, 1) for name in _DIMENSIONS])
        require_positive(ep=ep, expert_tp=expert_tp)
        _check_experts(grid[0].size, ep, expert_tp)
        device = torch.device(device_mesh.device_type)
        device = device if device.type == "cpu" else devices.default_device()
        mesh = _build(grid, ep, expert_tp, device, _as_timedelta(timeout))
        assert mesh is not None
        return mesh

    def close(self) -> None:
        """Collective. Give back the mesh's sockets, threads and NCCL buffers. What was built on it stops working.

        Only a job that goes through many layouts needs this. `torch.distributed` itself stays up.
        """
        groups = [group for axis in _AXES if (group := getattr(self, axis))._key and not group._closed]
        if groups and dist.is_initialized():
            gather_values(None, self.world)  # No rank hangs up on one that is still reading.
            for process_group in dict.fromkeys(group._process_group for group in groups):
                if process_group is not None:
                    side_groups.destroy(process_group)
        for group in groups:
            group._process_group, group._make, group._closed = None, None, True

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={getattr(self, axis).size}" for axis in ("tp", "cp", "dp", "pp", "ep"))
        return f"Mesh({sizes}, expert_tp={self.expert_tp.size}, rank={self.world.rank}, device={self.device})"


@overload
def init_mesh(
    *,
    tp: int = ...,
    pp: int = ...,
    cp: int = ...,
    ep: int = ...,
    expert_tp: int = ...,
    device: torch.device | str | None = ...,
    timeout: float | timedelta = ...,
    node_size: int | None = ...,
    ranks: None = ...,
) -> Mesh: ...
@overload
def init_mesh(
    *,
    tp: int = ...,
    pp: int = ...,
    cp: int = ...,
    ep: int = ...,
    expert_tp: int = ...,
    device: torch.device | str | None = ...,
    timeout: float | timedelta = ...,
    node_size: int | None = ...,
    ranks: Sequence[int],
) -> Mesh | None: ...
def init_mesh(
    *,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    expert_tp: int = 1,
    device: torch.device | str | None = None,
    timeout: float | timedelta = _TIMEOUT,
    node_size: int | None = None,
    ranks: Sequence[int] | None = None,
) -> Mesh | None:
    """Divide the job's ranks, or some of them, into axes. Every rank of the job calls this with the same sizes.

    It starts `torch.distributed` if torchrun or `srun` set the job up and nobody has started it.
    With no launcher it gives a mesh of one process. GPUs talk over NCCL and CPUs over gloo; ranks that
    share a GPU, which NCCL refuses, talk over gloo through host memory, and the first rank warns.

    Args:
        tp: Tensor-parallel size.
        pp: Pipeline-parallel size.
        cp: Context-parallel size. The ranks left over, world / (tp × cp × pp), are data parallel.
        ep: Expert-parallel size.
        expert_tp: Tensor-parallel size within an expert. ep × expert_tp must divide dp × cp × tp.
        device: By default the GPU of this local rank, or the CPU where there is none.
        timeout: Seconds that a rank waits for the others. Then gloo raises, and NCCL ends the process.
        node_size: How many consecutive global ranks share a fast link. A token crosses to each other node only once,
            however many of its experts are there. By default a node is the ranks that have one host name.
        ranks: The global ranks to divide, in ascending order; by default all. They then work as a job of their own
            would, and the other ranks get `None`.
    """
    require_positive(tp=tp, pp=pp, cp=cp, ep=ep, expert_tp=expert_tp)
    if node_size is not None:
        require_positive(node_size=node_size)
    limit = _as_timedelta(timeout)
    launched = not dist.is_initialized() and startup.find_launcher()
    chosen = _choose_device(device)
    if launched:
        # With srun's --gpus-per-task, a task sees only its own GPUs. Under torchrun, its ranks share those.
        alone = "SLURM_GPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        sharing = 1 if alone else _local("LOCAL_WORLD_SIZE", 1)
        own_gpu = chosen.type == "cuda" and sharing <= torch.cuda.device_count()
        startup.start(_GPU_BACKEND if own_gpu else "gloo", limit)
    world = dist.get_world_size() if dist.is_initialized() else 1
    members = np.arange(world) if ranks is None else _check_ranks(ranks, world, tp * cp * pp)
    grid = members[rank_grid(len(members), tp, pp, cp, ep, expert_tp)]
    return (
        _build(grid, ep, expert_tp, chosen, limit, node_size)
        if dist.is_initialized()
        else Mesh.single(chosen)
    )


def _check_ranks(ranks: Any, world: int, needed: int) -> np.ndarray:
    members = list(ranks) if isinstance(ranks, Sequence | np.ndarray) else []
    if (
        not members
        or not all(isinstance(rank, int | np.integer) and not isinstance(rank, bool) for rank in members)
        or members != sorted(set(members))
        or not 0 <= members[0] <= members[-1] < world
    ):
        raise LayoutError(
            f"ranks is {ranks!r:.200}. Pass a list or a range of different global ranks from 0 to {world - 1}, "
            "at least one, in ascending order."
        )
    if len(members) % needed:
        raise LayoutError(
            f"tp × cp × pp = {needed} does not divide the {len(members)} ranks in ranks=. Pass a multiple of "
            f"{needed} ranks, or change the sizes."
        )
    return np.array(members, dtype=np.int64)


def rank_grid(world: int, tp: int, pp: int, cp: int, ep: int, expert_tp: int) -> np.ndarray:
    """The global ranks as `[pp, dp, cp, tp]`, if the sizes fit."""
    needed = tp * cp * pp
    if world % needed:
        fitting = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
        raise LayoutError(
            f"tp={tp} × cp={cp} × pp={pp} = {needed} does not divide the world size, {world}. Launch a "
            f"multiple of {needed} ranks (torchrun --nproc-per-node {needed}), or make the product one of "
            f"{fitting}."
        )
    _check_experts(world // pp, ep, expert_tp)
    return np.arange(world).reshape(pp, -1, cp, tp)


def check_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh | None):
        raise LayoutError(
            f"mesh is {mesh!r}. Pass one from pc.init_mesh or pc.Mesh.from_device_mesh, or None."
        )
    return mesh or Mesh.single()


def _local(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))


def _as_timedelta(timeout: float | timedelta) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not 0 < seconds < math.inf:
        raise ConfigError(f"timeout must be a positive, finite number of seconds, but is {timeout!r}.")
    return timedelta(seconds=seconds)


def _choose_device(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise ConfigError(
            f"device={device!r} is not available. Use 'cpu', or 'cuda' with an NVIDIA or AMD GPU."
        )
    if chosen.index is None:
        rank = _local("LOCAL_RANK", dist.get_rank() if dist.is_initialized() else _local("RANK", 0))
        chosen = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    return chosen


def _check_experts(stage_ranks: int, ep: int, expert_tp: int) -> None:
    if stage_ranks % (ep * expert_tp):
        fitting = ", ".join(str(n) for n in range(1, stage_ranks + 1) if stage_ranks % n == 0)
        raise LayoutError(
            f"ep={ep} × expert_tp={expert_tp} does not divide the {stage_ranks} ranks of dp × cp × tp. "
            f"Make the product one of {fitting}."
        )


def _agree_on_backend(
    layout: list[Any],
    device: torch.device,
    timeout: timedelta,
    members: Sequence[int] | None = None,
    node_size: int | None = None,
) -> tuple[str, list[str]]:
    """Check that all the job's ranks asked for one layout. Learn their hosts, and whether two members share a GPU."""
    if dist.get_backend() == "fake":
        return "fake", [""] * dist.get_world_size()
    members, gpu = members or range(dist.get_world_size()), None
    # NCCL takes ranks with different values of NCCL_HOSTID for ranks on different machines.
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    if device.type == "cuda":
        gpu = f"{host}/{torch.cuda.get_device_properties(device).uuid}"
    raise_file_limit(dist.get_world_size())
    probe: Any = _join(np.arange(dist.get_world_size())[None], "gloo", timeout)
    try:
        with agreeing(Group.of(probe), advice="Give every rank the same sizes.", error=LayoutError) as facts:
            facts["(pp, dp, cp, tp, ep, expert_tp, device)"] = [*layout, device.type]
            facts["ranks="] = "all" if len(members) == dist.get_world_size() else list(members)
            facts["node_size="] = node_size
        everyones, hosts = zip(*gather_values([gpu, host], Group.of(probe)), strict=True)
    finally:
        dist.destroy_process_group(probe)
    gpus = {rank: everyones[rank] for rank in members}
    users = Counter(gpus.values())
    if gpu and len(users) < len(gpus) and dist.get_rank() == members[0]:
        sharing = [str(rank) for rank, theirs in gpus.items() if users[theirs] > 1]
        warnings.warn(
            f"Ranks {', '.join(sharing[:16])}{' and more' * (len(sharing) > 16)} each share a GPU with another, which "
            "NCCL refuses. So the whole mesh talks over gloo through host memory, which is much slower. Start one "
            "rank for each GPU.",
            stacklevel=4,
        )
    return _GPU_BACKEND if gpu and len(users) == len(gpus) else "gloo", list(hosts)


def _join(rows: np.ndarray, backend: str, timeout: timedelta) -> dist.ProcessGroup | None:
    """Collective over the job. This rank's group, of those whose ranks are the `rows`, or `None` if it is in none.

    Each rank makes only its own. If the default group is bound to a device, one NCCL split makes them all.
    """
    serial, mine = _torch.next_group_name(), rows[(rows == dist.get_rank()).any(1)]
    split = "nccl" in backend and _torch.can_split_default_group(rows.tolist())
    ranks = (mine if len(mine) else rows)[0].tolist()
    make = partial(_torch.new_subgroup, None, f"{serial}:{ranks[0]}", ranks, backend, timeout, split=split)
    if len(mine):
        return connect(make, len(ranks), backend)
    if split:
        make()
    return None


def _build(
    grid: np.ndarray,
    ep: int,
    expert_tp: int,
    device: torch.device,
    timeout: timedelta,
    node_size: int | None = None,
) -> Mesh | None:
    """A rank outside the grid goes through the same calls, since groups are named by counting them."""
    members = sorted(grid.flatten().tolist())
    backend, hosts = _agree_on_backend([*grid.shape, ep, expert_tp], device, timeout, members, node_size)
    mesh = lay_out(
        grid, ep, expert_tp, device, lambda rows: _join(rows, backend, timeout) if rows.shape[1] > 1 else None
    )
    me = dist.get_rank()
    name = f"{_torch.next_group_name()}:{me}"
    alone = cache(
        partial(connect, partial(_torch.new_subgroup, None, name, [me], backend, timeout), 1, backend)
    )
    for axis in _AXES:
        if (group := getattr(mesh, axis)).size == 1:
            group._make_on_demand(alone, name, backend)
    nodes = (
        np.unique(hosts, return_inverse=True)[1] if node_size is None else np.arange(len(hosts)) // node_size
    )
    mesh.ep._nodes = tuple(nodes[list(mesh.ep.ranks)].tolist())
    return mesh if dist.get_rank() in members else None


def lay_out(
    grid: np.ndarray,
    ep: int,
    expert_tp: int,
    device: torch.device,
    join: Callable[[np.ndarray], dist.ProcessGroup | None],
    kind: Callable[..., Group] = Group,
) -> Mesh:
    """`join` gets the ranks of all the groups of an axis, one in each row, and returns this rank's group."""
    experts = np.sort(grid.reshape(len(grid), -1)).reshape(len(grid), -1, ep, expert_tp)
    made: dict[tuple[str, bytes, int], dist.ProcessGroup | None] = {}

    def axis(name: str, ranks: np.ndarray, *dims: int, traffic: str) -> Group:
        size = math.prod(ranks.shape[dim] for dim in dims)
        rows = np.moveaxis(ranks, dims, range(-len(dims), 0)).reshape(-1, size)
        # Axes with the same ranks share a communicator only if they carry the same kind of traffic:
        # a communicator runs its operations in order, so sharing more would undo overlap.
        key = (traffic, rows.tobytes(), size) if size > 1 else ("", b"", 1)
        if key not in made:
            made[key] = join(rows)
        return kind(made[key], name=name)

    mesh = Mesh(
        device,
        tp=axis("tp", grid, 3, traffic="tensor"),
        cp=axis("cp", grid, 2, traffic="context"),
        dp=axis("dp", grid, 1, traffic="data"),
        pp=axis("pp", grid, 0, traffic="pipeline"),
        dp_cp=axis("dp_cp", grid, 1, 2, traffic="data"),
        ep=axis("ep", experts, 2, traffic="expert"),
        expert_tp=axis("expert_tp", experts, 3, traffic="tensor"),
        expert_dp=axis("expert_dp", experts, 1, traffic="data"),
        world=axis("world", grid, 0, 1, 2, 3, traffic="world"),
    )
    for name in _AXES:
        group = getattr(mesh, name)
        group._data_ranks = mesh.dp.ranks
        group._mesh_ranks = tuple(np.searchsorted(mesh.world.ranks, group.ranks).tolist())
    return mesh
