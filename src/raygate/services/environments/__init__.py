"""Uploaded code, and the Python environments that are built from it."""
