"""Schedules as data, with their simulator, search and proof. Nothing here communicates."""
