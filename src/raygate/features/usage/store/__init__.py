"""The rows of daily sums and budgets."""
