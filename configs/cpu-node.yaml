version: 1
description: Compute nodes without accelerators
extends: default
limits:
  nofile: 65536
  memlock: max
