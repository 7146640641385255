"""The parts that plug into the core, which imports none of them."""
