# Goes to /etc/mpilaunch/profiles/. Profiles are tried in the order of their names, so this one
# comes before gpu-node.
version: 1
description: The debug partition, with core files and kept temporary files
extends: cpu-node
match:
  partition: debug
tmpdir:
  mode: private
  keep: always
limits:
  core: max
