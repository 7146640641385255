"""The rows of channels and deliveries."""
