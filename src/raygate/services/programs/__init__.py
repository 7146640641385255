"""Programs, their arguments, and a project's files."""
