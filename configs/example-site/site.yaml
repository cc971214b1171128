# Goes to /etc/mpilaunch/site.yaml, and applies on top of every built-in profile.
# Keep to what holds on all machines, login nodes included.
version: 1
tmpdir:
  # A node without /local falls through to the next candidate.
  candidates: [$SLURM_TMPDIR, /local/$USER, /tmp]
env:
  default:
    NCCL_DEBUG: WARN  # a user's own value wins
cleanup:
  keep_failed: 3d
