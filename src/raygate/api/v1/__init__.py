"""Raygate's own API."""
