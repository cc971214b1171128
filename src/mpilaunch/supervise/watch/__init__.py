"""Watching the running job. `thread.py` drives the checks: `start`, `failure`, `launches` and `silence`."""
