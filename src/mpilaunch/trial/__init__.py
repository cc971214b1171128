"""Trying MPI's start-up, and finding the setting or the node that makes it fail."""
