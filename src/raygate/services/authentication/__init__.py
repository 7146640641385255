"""Finds out who sent a request, and which roles they have."""
