"""The HTTP client for a Ray cluster."""
