"""The gateway's use cases. Each checks the caller's role, and then reads or changes the store."""
