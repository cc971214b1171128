"""Slurm hooks, which protect jobs that never call mpilaunch, and their installation."""
