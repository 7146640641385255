"""Comparing jobs, fetching their code, and running commands beside them."""
