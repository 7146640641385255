"""The folders and URIs in which jobs keep what must outlive an attempt."""
