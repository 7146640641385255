"""The commands for queues, clusters and Kubernetes."""
