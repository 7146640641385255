"""The rows of tokens, secrets, people and the audit trail."""
