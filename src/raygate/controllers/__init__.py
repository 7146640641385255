"""The loops that admit, run and clean up. Each runs under a lease, which fences its writes."""
