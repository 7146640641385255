"""Builds and runs the server process, and backs up, restores and checks its storage."""
