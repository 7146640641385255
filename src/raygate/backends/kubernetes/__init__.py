"""Access to Kubernetes, for the back ends that need it. All its modules but `access` need the `kubernetes` extra."""
