"""A job gateway for Ray."""
