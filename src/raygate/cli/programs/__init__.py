"""The commands for programs and a project's files."""
