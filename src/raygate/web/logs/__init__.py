"""Shows logs in pages."""
