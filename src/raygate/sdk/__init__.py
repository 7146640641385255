"""The Python client. It never imports Ray."""
