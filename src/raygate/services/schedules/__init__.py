"""Keeping schedules, and submitting their jobs."""
