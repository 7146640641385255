"""Access to Kubernetes, for the back ends that need it. Importing its modules needs the `kubernetes` extra."""
