"""The loops that admit, run and clean up. They run on the leader alone, and every write of theirs is fenced."""
