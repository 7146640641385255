"""Ray's routes, and Raygate's own under /v1."""
