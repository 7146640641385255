"""Admission under quota: a snapshot and a time in, decisions with reasons out."""
