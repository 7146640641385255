"""Usage reports and budgets."""
