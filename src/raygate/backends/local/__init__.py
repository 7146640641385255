"""Ray clusters as processes on the gateway's machine."""
