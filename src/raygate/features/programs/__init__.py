"""Programs: code that is published once and run by name."""
