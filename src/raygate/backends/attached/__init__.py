"""The `attached` back end: a cluster that someone else runs."""
