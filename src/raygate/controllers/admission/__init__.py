"""Admits waiting jobs, and keeps what admission reads up to date."""
