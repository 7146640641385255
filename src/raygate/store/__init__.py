"""All of the core's SQL. Each function takes a transaction, so that callers can combine several in one."""
