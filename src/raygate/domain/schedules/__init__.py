"""Schedules: when they tick, and what is recorded of them."""
