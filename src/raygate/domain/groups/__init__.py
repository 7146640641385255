"""Groups of jobs, and dependencies between jobs."""
