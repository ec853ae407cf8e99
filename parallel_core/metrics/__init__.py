"""Timers, and the end-to-end figures of a run."""

from parallel_core.metrics.run import RunMetrics
from parallel_core.metrics.sinks import JsonLinesSink, LoggingSink, TensorBoardSink
from parallel_core.metrics.timers import Timers, Timing

__all__ = ["JsonLinesSink", "LoggingSink", "RunMetrics", "TensorBoardSink", "Timers", "Timing"]
