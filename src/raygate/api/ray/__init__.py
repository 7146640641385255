"""Ray's own Jobs API, as the gateway serves it."""
