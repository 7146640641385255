"""Deletes what has expired, or what nothing refers to."""
