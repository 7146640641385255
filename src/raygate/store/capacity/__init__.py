"""The rows of clusters, outages and queue samples."""
