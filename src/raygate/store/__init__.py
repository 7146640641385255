"""All SQL. Each function takes a transaction; only `database` and `broadcast` know the dialect."""
