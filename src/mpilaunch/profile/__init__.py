"""Profiles: one schema, the YAML reader, and lookup with `extends` and `--set`."""
