"""Every collective and send of the library, and the means to watch and check them."""

from parallel_core.comm.host_syncs import count_host_syncs
from parallel_core.comm.strictness import strict
from parallel_core.comm.tracing import Event, Trace, trace

__all__ = ["Event", "Trace", "count_host_syncs", "strict", "trace"]
