"""A project's files."""
