"""Notices: who wants them, where they may go, and how they read."""
