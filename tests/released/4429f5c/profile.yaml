# Every key of the released version, with another value than its default wherever there is one.
version: 1
description: Every key
extends: cpu-node
match: {hostname: "gpu*", partition: [a100, h100], gpu: true, container: false}
tmpdir: {mode: private, candidates: [/local/$USER, /var/tmp], min_free: 2M, max_length: 80, keep: never}
session_dir: {candidates: [/var/tmp, /tmp], min_free: 1M}
shm: {dir: /var/tmp, wanted: 1M, min_free: 2M}
hwloc: {exclude: [gl, opencl]}
mpi: {allow_root: true, oversubscribe: true, term_wait: 2s, skip_absent: false}
nodes: {wrap: false}
python: {abort_on_exception: true, stacks: false}
threads: {share: true}
gpus: {one_per_rank: true}
mca: {btl_vader_single_copy_mechanism: none}
env:
  set: {FROM_PROFILE: 0700}
  default: {NCCL_DEBUG: off}
  unset: [DISPLAY]
limits: {nofile: 2048, memlock: max, stack: 16M, core: 0, nproc: 4096}
verify: {mode: never, timeout: 1m}
commands:
  launchers: {siterun: mpirun}
  prefixes: {measure: [-o]}
  containers: [box]
cleanup:
  processes: all
  grace: 1s
  older_than: 1h30m
  keep_failed: 2d
  held_segments: [solver_*]
  owned_segments: ["mesh_{pid}_*"]
rules: {shm-too-small: error, bound-to-one-core: off}
