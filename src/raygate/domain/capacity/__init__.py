"""Where jobs run: clusters, and the placement of a job on one."""
