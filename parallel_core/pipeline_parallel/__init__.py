"""Pipeline parallelism: schedules as data, a simulator, a verifier and one executor."""

from parallel_core.pipeline_parallel.runtime.linears import defer_weight_grads
from parallel_core.pipeline_parallel.runtime.pipeline import Pipeline, StepResult
from parallel_core.pipeline_parallel.runtime.recording import Recording
from parallel_core.pipeline_parallel.schedules.actions import Action
from parallel_core.pipeline_parallel.schedules.named import build_schedule, stage_ids
from parallel_core.pipeline_parallel.schedules.schedule import Schedule
from parallel_core.pipeline_parallel.schedules.search import search_schedule
from parallel_core.pipeline_parallel.schedules.simulation import Simulation, simulate
from parallel_core.pipeline_parallel.schedules.verification import verify

__all__ = [
    "Action",
    "Pipeline",
    "Recording",
    "Schedule",
    "Simulation",
    "StepResult",
    "build_schedule",
    "defer_weight_grads",
    "search_schedule",
    "simulate",
    "stage_ids",
    "verify",
]
