"""Specs, states, quantities and errors. Nothing here does I/O."""
