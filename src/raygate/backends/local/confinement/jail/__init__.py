"""The program that starts a command inside its confinement.

It runs as the top-level package `jail`, without site packages, because two of its processes stay beside each cluster.
So it uses the standard library alone, and imports its own modules relatively.
"""
