"""The client's calls, in one module for each subject."""
