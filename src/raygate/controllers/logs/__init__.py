"""Copies logs and other evidence from clusters."""
