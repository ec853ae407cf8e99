"""Checks that users run on their own compositions."""

from parallel_core.testing.single_process import assert_matches_single_process

__all__ = ["assert_matches_single_process"]
