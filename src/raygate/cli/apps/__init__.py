"""The commands for Serve apps."""
