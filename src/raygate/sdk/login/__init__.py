"""Finds the gateway and the token."""
