"""Submits jobs, stores each change of their state, and reads them and their logs."""
