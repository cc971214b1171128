#!/bin/sh
# Written by `mpilaunch slurm install`; run that again to change it.
report() (
  PATH=/usr/bin:/bin
  text() { printf %s "$1" | tail -n 1 | tr -cd ' -~' | tr '"\\' "'/" | cut -c 1-300; }
  line=$(printf '{"version": 1, "time": "%s", "host": "%s", "by": "prolog", "event": "failure", ' \
    "$(date -u +%Y-%m-%dT%H:%M:%SZ)" "$(text "$(uname -n)")"
  printf '"user": "%s", "job": "%s", "message": "failed: mpilaunch did not start or finish (status %s): %s"}' \
    "$(text "$SLURM_JOB_USER")" "$(text "$SLURM_JOB_ID")" "$1" "$(text "$said")")
  umask 022; mkdir -p /run/mpilaunch && echo "$(date +%s) prolog" >>"/run/mpilaunch/failures.$(uname -n)"
  log=/mnt/log; umask 027
  [ ! -h "$log" ] && { [ ! -e "$log" ] || { [ -f "$log" ] && [ -O "$log" ]; }; } && printf '%s\n' "$line" >>"$log" ||
  timeout 2 logger -t mpilaunch -p daemon.err -- "$line"
) >/dev/null 2>&1
status=0
{ said=$( /usr/bin/timeout -s KILL 8 PREFIX/bin/python3 -I -m mpilaunch slurm prolog --log /mnt/log --profile /mnt/site/p.yaml </dev/null 2>&1 >/dev/null) || report $?; } 2>/dev/null
exit "$status"
