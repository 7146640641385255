"""Keeps one project's requests from using up the gateway."""
