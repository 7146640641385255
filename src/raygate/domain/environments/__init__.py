"""What a job runs with: its packages, its requirements and Ray's runtime_env."""
