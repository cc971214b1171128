"""Owning a job on a node: as its parent, or detached."""
