"""The commands for logins, tokens and secrets."""
