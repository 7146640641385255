"""Looking into jobs: their use, commands on their clusters, and what differs between them."""
