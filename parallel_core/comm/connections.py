"""How the hosts of a new group connect, so that a large job does not need a socket between every two ranks."""

from __future__ import annotations

import os
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from parallel_core import _torch
from parallel_core.comm import gloo_threads
from parallel_core.comm.group import is_large
from parallel_core.errors import CommError, ConfigError

_LAZY = "TORCH_GLOO_LAZY_INIT"
_OTHER_FILES = 256


def connect(make: Callable[[], dist.ProcessGroup], size: int, backend: str) -> dist.ProcessGroup:
    """Collective over a new group of `size` ranks, which `make` creates.

    By default each rank of a gloo group reads every other's address from the store, and connects to it. In a large
    group it does so on first use. gloo's barrier then connects the ranks that lie a power of two apart, which are all
    that its all-reduce, all-gather and broadcast use. So a bad address shows here, and those never need the store.
    """
    if "gloo" not in backend:
        return make()
    try:
        with gloo_threads.no_preemption(backend), _on_first_use(is_large(size)):
            made = make()
        if is_large(size):
            _torch.gloo_barrier(made)
    except RuntimeError as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        raise CommError(
            f"{socket.gethostname()} could not connect to a group of {size} ranks. If none of them has failed or is "
            "late, set GLOO_SOCKET_IFNAME to a network interface by which the nodes reach each other. It is "
            f"{repr(interface) if interface else 'unset, so gloo took the address of the host name'}. "
            f"The back end said: {error}"
        ) from error
    return made


@contextmanager
def _on_first_use(wanted: bool) -> Iterator[None]:
    """torch reads this option only from the environment. A value that the user has set stays."""
    if changed := wanted and _LAZY not in os.environ:
        os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        if changed:
            del os.environ[_LAZY]


def raise_file_limit(world: int) -> None:
    """Let this process open the sockets that a job of `world` ranks may need, or raise if the system forbids it."""
    soft, hard = (
        float("inf") if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    # Every rank connects to rank 0 for the store, and again at a checkpoint. All ranks refuse, so that none waits.
    if hard < (needed := 2 * world + _OTHER_FILES):
        raise ConfigError(
            f"A job of {world} ranks needs {needed} open files on its first rank, but the hard limit is {hard}. Have "
            "it raised: `ulimit -Hn` shows it, and `docker run --ulimit nofile=` sets it for a container."
        )
    # An all-to-all between hosts reaches every rank of its group, and a rank is in up to about 16 groups.
    if soft < (wanted := min(16 * world + _OTHER_FILES, hard)):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (int(wanted), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
