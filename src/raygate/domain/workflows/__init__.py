"""Groups of jobs, dependencies and schedules."""
