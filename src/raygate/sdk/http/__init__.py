"""Sends requests to a gateway, and reads its answers."""
