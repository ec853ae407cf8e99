"""Seeds every test, and runs those marked `world` on all the ranks of a torchrun job."""

import gc
import os
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, settings

from parallel_core import comm, init_mesh
from tests.harness import sampling
from tests.harness.ranks import Ranks

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
DEADLINE = 90
ELSEWHERE = pytest.StashKey[bool]()
OPEN_MESHES = 4

# torch keeps the stack of each of its last 2,000 collectives. That takes time, and looks like a leak as it fills.
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")

if os.environ.get("NCCL_ON_A_SHARED_CARD"):  # See benchmarks/gpu_check.py.
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{os.environ['RANK']}"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
    # Ranks must draw the same examples, and shrinking follows what failed on one of them.
    phases=[Phase.explicit, Phase.generate] if WORLD > 1 else list(Phase),
)
settings.load_profile("seeded")


_meshes = {}


def _mesh(**sizes):
    options = {"device": "cpu", "timeout": DEADLINE} | {axis: n for axis, n in sizes.items() if n != 1}
    key = frozenset(options.items())
    if key not in _meshes:
        _meshes[key] = init_mesh(**options)  # Tests of scripts replace `pc.init_mesh`.
    return _meshes[key]


@pytest.fixture
def make_mesh():
    """`pc.init_mesh` on the CPU. Tests share the newest meshes, and older ones are closed: idle groups still poll."""
    for key in list(_meshes)[1 : 1 - OPEN_MESHES]:
        _meshes.pop(key).close()
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            _clear_sharding_prop_cache()  # It would answer for a new DeviceMesh with an equal, closed one.
    return _mesh


@pytest.fixture
def mesh(make_mesh):
    """All the ranks as one tensor-parallel group."""
    return make_mesh(tp=WORLD)


@pytest.fixture
def shared_path(request, tmp_path):
    """A fresh folder that is the same on every rank."""
    if WORLD == 1:
        return tmp_path
    return type(tmp_path)(request.config.ranks.share(request.node.nodeid, str(tmp_path)))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_configure(config):
    if WORLD > 1:
        _mesh(tp=WORLD)
        config.ranks = Ranks(config, dist.get_rank(), WORLD, DEADLINE, on_failure=_meshes.clear)
        config.pluginmanager.register(config.ranks)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Imports make millions of objects that stay, and every full collection would walk them.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path):
    # Only the sweep runs on so many ranks, and each of them would spend long importing the other tests.
    return (WORLD > 4 and collection_path.is_file() and collection_path.name != "test_sweep.py") or None


def pytest_itemcollected(item):
    # Under xdist a file's tests stay together, and those that launch jobs of their own take turns.
    launches = hasattr(getattr(item, "module", None), "torchrun")
    item.add_marker(pytest.mark.xdist_group("launches" if launches else item.path.stem))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def sizes(item):
        marker = item.get_closest_marker("world")
        if marker and max(marker.args) > 4 and item.path.name != "test_sweep.py":
            raise pytest.UsageError(f"{item.nodeid} would never run: see pytest_ignore_collect.")
        return marker.args if marker else (1,)

    here = [item for item in items if WORLD in sizes(item)]
    others = set(items) - set(here) | sampling.left_out(here, WORLD)
    config.hook.pytest_deselected(items=list(others))
    config.stash[ELSEWHERE] = bool(others)
    items[:] = [item for item in items if item not in others]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionfinish(session, exitstatus):
    # The selected tests may all belong to other world sizes. xdist's controller can't tell, since it collects none.
    elsewhere = session.config.stash.get(ELSEWHERE, session.config.pluginmanager.has_plugin("dsession"))
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and elsewhere:
        session.exitstatus = pytest.ExitCode.OK


@pytest.fixture(scope="session")
def _recorder():
    from tests.gpu_route import lines

    recorder = lines.recorder(os.environ["GPU_LINES"])
    yield recorder
    recorder.save()


@pytest.fixture(autouse=True)
def _covered(request):
    """Records the lines that a test executes, for `tests.gpu_route.lines`."""
    from tests.gpu_route import lines

    if not os.environ.get("GPU_LINES") or WORLD > 2 or not lines.is_recorded(request.path):
        yield
        return
    with request.getfixturevalue("_recorder").collect():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if WORLD == 1 or pyfuncitem.get_closest_marker("lenient"):
        return (yield)
    with comm.strict():
        return (yield)
