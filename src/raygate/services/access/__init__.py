"""Who may do what: tokens, sessions, secrets and the audit log."""
