"""Packages, logs and files, on disk or in S3."""
