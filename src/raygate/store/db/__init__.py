"""The database itself: connections, tables, migrations, leases and wake-ups."""
