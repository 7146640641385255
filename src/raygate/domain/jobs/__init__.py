"""A job and its attempts: what is asked for, what is stored, and the rules of its lifecycle."""
