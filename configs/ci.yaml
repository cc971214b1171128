version: 1
description: Test runners, with root, more ranks than cores, and nothing left between steps
extends: container
tmpdir:
  mode: private
mpi:
  oversubscribe: true
cleanup:
  processes: all
watch:
  rank_failure: end
