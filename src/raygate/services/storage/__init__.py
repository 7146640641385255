"""Gives jobs a folder or URI that outlives an attempt, and limits how much a project stores."""
