"""Runs controllers: the replica, its leases and its loops."""
