"""Queues and clusters, and the scheduler's view of them."""
