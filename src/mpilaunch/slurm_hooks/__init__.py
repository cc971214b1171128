"""Slurm's prolog, task prolog and epilog, and their installation."""
