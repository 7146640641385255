"""The stored configuration."""
