"""Stores packages, logs and files, on disk or in a bucket."""
