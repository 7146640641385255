"""Callers, users and the settings of single sign-on (OIDC)."""
