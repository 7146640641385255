"""Manages tokens, browser sessions, secrets and the audit trail."""
