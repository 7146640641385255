"""Use cases, and who may do them."""
