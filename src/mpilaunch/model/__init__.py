"""Frozen records and enums, which round-trip through JSON. Nothing here reads the machine.

`codec` reads the records' annotations at run time, so they are written as Python 3.9 can evaluate them.
"""
