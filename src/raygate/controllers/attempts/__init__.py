"""Runs attempts on their clusters."""
