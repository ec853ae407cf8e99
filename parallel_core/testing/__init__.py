"""Checks that users run on their own compositions."""

from parallel_core.testing.drift import assert_copies_equal
from parallel_core.testing.single_process import assert_matches_single_process

__all__ = ["assert_copies_equal", "assert_matches_single_process"]
