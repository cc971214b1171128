# Sourced on another node by Open MPI's launch agent, just before
#     env -u MPILAUNCH -u PAYLOAD orted ARG...
# Where this file is missing or mpilaunch is broken, that is a plain env and the daemon runs bare.
env() {
  if [ -x "$2" ] && "$2" --version >/dev/null 2>&1; then
    exec "$2" "--forwarded=$4" -- env "$@"
  fi
  exec env "$@"
}
