"""Frozen records and enums, which round-trip through JSON. Nothing here reads the machine."""
