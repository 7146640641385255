"""Serve apps, as they are asked for and as they are stored."""
