"""A set of ranks that communicate, as a value that modules can hold and copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import torch.distributed as dist

from parallel_core.errors import CommError, LayoutError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

GroupLike: TypeAlias = Union["Group", dist.ProcessGroup, "DeviceMesh", None]
_SMALL = 64  # Ranks. Up to here, a message to every other rank is the quickest way, and its sockets are few.


def is_large(size: int) -> bool:
    """Whether the hosts of a group of this size talk only to the few ranks that a ring or a tree needs."""
    return size > _SMALL


class Group:
    """The ranks of one axis, as seen from this process.

    Wherever the library takes `group=`, it accepts a `Group`, a `ProcessGroup`, a 1-D `DeviceMesh`,
    or `None` for one process. Copying a module shares its groups.

    Attributes:
        size: How many ranks there are.
        rank: This process's index among them.
        ranks: Their global ranks, in order.
        name: A label for traces and errors, such as `"tp"`.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None, *, name: str = "group") -> None:
        self._process_group, self._closed = process_group, False
        self.name = name
        self.ranks: tuple[int, ...] = (dist.get_rank() if dist.is_initialized() else 0,)
        self.rank = 0
        self._key = ""
        self._make: Callable[[], dist.ProcessGroup] | None = None
        self._data_ranks: tuple[int, ...] | None = None  # For an axis of a mesh: the ranks of that mesh's dp.
        self._backends: dict[str, str] = {}
        if process_group is not None:
            self.ranks = tuple(dist.get_process_group_ranks(process_group))
            self.rank = process_group.rank()
            self._key = process_group.group_name
            for pair in dist.get_backend_config(process_group).split(","):
                device_type, _, backend = pair.partition(":")
                self._backends[device_type] = backend
        self.size = len(self.ranks)
        # For an axis of a mesh, the ranks' indices in its `world`. Results must not depend on where a mesh lies.
        self._mesh_ranks = self.ranks
        self._nodes = (0,) * self.size  # Each rank's machine. Only `mesh.ep` knows of more than one.
        # In a dry run the other ranks do not exist, and tensors may stay on the meta device.
        self._simulated = "fake" in self._backends.values()

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The torch group, or `None` for one process."""
        if self._closed:
            raise CommError(f"The mesh of {self} was closed. Build the model again, on a mesh that is open.")
        if self._process_group is None and self._make is not None:
            self._process_group = self._make()
        return self._process_group

    def _make_on_demand(self, make: Callable[[], dist.ProcessGroup], key: str, backend: str) -> None:
        """For an axis of one rank, which needs no torch group until one is asked for. torch takes `None` for all."""
        self._make, self._key, self._simulated = make, key, backend == "fake"
        self._backends = dict(dist.BackendConfig(dist.Backend(backend)).get_device_backend_map())

    @staticmethod
    def of(group: GroupLike) -> Group:
        """Turn any accepted form of a group into a `Group`."""
        if isinstance(group, Group):
            return group
        if group is None or isinstance(group, dist.ProcessGroup):
            return Group(group)
        if isinstance(group, dist.device_mesh.DeviceMesh):
            if group.ndim != 1:
                raise LayoutError(
                    f"A group is one dimension of a DeviceMesh, but this one has {group.ndim}. "
                    "Pick one, as in device_mesh['tp']."
                )
            return Group(group.get_group(), name=(group.mesh_dim_names or ("group",))[0])
        raise LayoutError(
            f"group must be a Group, a ProcessGroup that this rank belongs to, a 1-D DeviceMesh or None, "
            f"but is {group!r}. From a Mesh, pass one axis, as in mesh.tp."
        )

    def _post(self, event: Any, post: Callable[..., Sequence[Any]], *buffers: Sequence[Any]) -> Sequence[Any]:
        """Hand an operation to torch. A dry run's groups answer some themselves."""
        return post(*buffers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Group) or self._key != other._key:
            return False
        return self.size == other.size == 1 or self._process_group is other._process_group

    def __hash__(self) -> int:
        return hash(self._key)

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __repr__(self) -> str:
        return f"Group({self.name}, rank {self.rank} of {self.size})"


def job_group() -> Group:
    """All the ranks of the job, on torch's default group."""
    return Group(dist.group.WORLD if dist.is_initialized() else None, name="job")
