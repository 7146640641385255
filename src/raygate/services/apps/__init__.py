"""Serve apps, the jobs that hold their clusters, and their routes."""
