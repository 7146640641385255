"""Raygate measured beside stock Ray, and at scale. docs/performance.md gives the method of each row."""
