"""Schedules: jobs that are submitted at set times."""
