"""Reports of usage, budgets, and the limit on a project's stored data."""
