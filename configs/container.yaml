version: 1
description: Inside a container, where running as root is normal
extends: default
mpi:
  allow_root: true
