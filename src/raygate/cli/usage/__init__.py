"""The command that reports usage."""
