"""The commands that submit, follow and manage jobs."""
