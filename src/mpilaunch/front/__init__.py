"""What stands in front of a rank: it applies the node's plan, and becomes the command or its plain parent.

A node may have hundreds of ranks, and an install is often on a shared file system. So this folder imports nothing of
mpilaunch, and of Python only what is built in or loaded anyway. `signal`, `typing`, `json` and `contextlib` would
each add a quarter to a rank's cost.
"""
