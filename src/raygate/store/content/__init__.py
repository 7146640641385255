"""The rows of packages, files and environments, and the blobs that they name."""
