"""Serve apps."""
