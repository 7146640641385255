"""Confines local clusters and environment builds, so that a job reaches no more than its submitter may."""
