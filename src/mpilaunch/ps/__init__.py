"""`mpilaunch ps`: the jobs that are running, and their stacks."""
