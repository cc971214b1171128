"""Reading this machine: /proc, mounts, cgroups, sockets, and the system calls that Python lacks."""
