"""Submitting jobs, storing the steps of their lives, and reading them and their logs."""
