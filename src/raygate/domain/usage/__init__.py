"""Usage: what attempts add up to, what that costs, and budgets."""
