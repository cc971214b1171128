"""What is known of other systems: one file for each launcher, scheduler, MPI library and GPU vendor.

Each folder has an interface in `base.py`, and a registry in `__init__.py`. Code elsewhere asks through
those, and never compares a system's name. Integrations do no I/O of their own; they are handed a `Machine`.
"""
