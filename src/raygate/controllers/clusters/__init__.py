"""Starts, watches and deletes clusters."""
