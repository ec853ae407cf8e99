"""Turns the variables that `srun` gives a task into those that torchrun would."""

from __future__ import annotations

import re
from collections.abc import Mapping

from parallel_core.errors import ConfigError

_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, ids stand for a batch script, salloc's shell and the like.
_PORTS = range(15_000, 29_000)  # Below torchrun's default, and the ports that Linux hands out by itself.
_FIRST_HOST = re.compile(r"(?:[\w.-]|\[\d[\d,-]*\])++(?=,|$)")
_COUNT = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?")


def torchrun_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Empty unless this process is one of several tasks of a step. `MASTER_ADDR` and `MASTER_PORT` stay if set.

    A batch script and `srun --pty` see a number of tasks too, but only one process runs, which would wait for ever.
    """
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PTY_PORT" in env:
        return {}
    tasks, step = _number(env, "SLURM_STEP_NUM_TASKS"), _number(env, "SLURM_STEP_ID")
    if tasks < 2 or step >= _SPECIAL_STEPS:
        return {}
    if (rank := _number(env, "SLURM_PROCID")) >= tasks:
        raise _unreadable(env, "SLURM_PROCID", f"a number below {tasks}")
    # Steps of one job, and jobs with close ids, may share a node.
    port = _PORTS[(101 * _number(env, "SLURM_JOB_ID") + step) % len(_PORTS)]
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": str(_number(env, "SLURM_LOCALID")),
        "LOCAL_WORLD_SIZE": str(_tasks_on_node(env)),
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_host(env),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _number(env: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"\d{1,19}", env.get(name, "")):
        raise _unreadable(env, name, "a number")
    return int(env[name])


def _first_host(env: Mapping[str, str]) -> str:
    if not (first := _FIRST_HOST.match(env.get("SLURM_STEP_NODELIST", ""))):
        raise _unreadable(env, "SLURM_STEP_NODELIST", "a list such as n[007-009,012]")
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", first[0])


def _tasks_on_node(env: Mapping[str, str]) -> int:
    node = _number(env, "SLURM_NODEID")
    for entry in env.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        if not (count := _COUNT.fullmatch(entry)):
            break
        if (node := node - int(count[2] or 1)) < 0:
            return int(count[1])
    raise _unreadable(env, "SLURM_STEP_TASKS_PER_NODE", "a count for each node, such as 2(x3),1")


def _unreadable(env: Mapping[str, str], name: str, needed: str) -> ConfigError:
    return ConfigError(
        f"This looks like a task of srun, but {name} is {env.get(name)!r:.200} and not {needed}. Pass srun's "
        "variables on unchanged, or set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT yourself."
    )
