"""Notices: events that are sent to webhooks, Slack and mail."""
