"""Watching the running job. `thread.py` drives the three checks: `start`, `failure` and `silence`."""
