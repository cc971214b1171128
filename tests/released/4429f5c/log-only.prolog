#!/bin/sh
# Written by `mpilaunch slurm install`; run that again to change it.
status=0
{ /usr/bin/timeout -s KILL 30 PREFIX/bin/python3 -I -m mpilaunch slurm prolog --log-only --log /mnt/log </dev/null; } >/dev/null 2>/dev/null
exit "$status"
