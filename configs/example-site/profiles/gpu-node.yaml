# Goes to /etc/mpilaunch/profiles/, where it shadows the built-in of the same name.
version: 1
description: The site's A100 nodes
extends: gpu-node  # the built-in, with site.yaml on top
match:  # all must hold; then users need no --profile
  hostname: ["gpu*", "dgx*"]
  gpu: true
tmpdir:
  mode: private
shm:
  wanted: 8G
hwloc:
  exclude: [gl, opencl]
env:
  default:
    NCCL_IB_HCA: mlx5
rules:
  gpu-visibility: error  # refuse more ranks than GPUs
