"""The rows of jobs, and of all that belongs to a job."""
