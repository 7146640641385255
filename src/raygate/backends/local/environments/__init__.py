"""Python environments for local clusters: built once for a project, and copied for each attempt."""
