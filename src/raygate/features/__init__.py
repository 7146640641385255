"""The features. Each has a `feature.py`, which says what it adds to the core, and `server/features.py` lists them."""
