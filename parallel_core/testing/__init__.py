"""Checks that users run on their own compositions and hardware."""

from parallel_core.testing.device import RouteResult, check_device
from parallel_core.testing.drift import assert_copies_equal
from parallel_core.testing.single_process import assert_matches_single_process

__all__ = ["RouteResult", "assert_copies_equal", "assert_matches_single_process", "check_device"]
