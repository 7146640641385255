"""Decides which waiting jobs get quota. It does no I/O: it takes a snapshot and a time, and returns decisions."""
