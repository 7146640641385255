"""Packs and uploads a job's code."""
