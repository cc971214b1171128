version: 1
description: Shared GPU machines; also runs where there is no GPU
extends: cpu-node
launcher:
  auto: gpus
threads:
  share: true
shm:
  wanted: 512M
watch:
  # A failed rank would leave the others spinning on their GPUs.
  rank_failure: end
