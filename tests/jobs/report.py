"""Says what each rank finds on its node, then waits for a file like hold.py."""

import json
import os
import re
import resource
import socket
import sys
import time
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
total = world.allreduce(1)
maps = Path("/proc/self/maps").read_text()
found = {
    "host": socket.gethostname(),
    "size": world.size,
    "sum": total,
    "segments": sorted(set(re.findall(r"/\S*(?:_segment\.|mpich_shm_)\S+", maps))),
    "session": os.environ.get("PMIX_SERVER_TMPDIR", ""),
    "nofile": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "env": {name: os.environ.get(name) for name in ("TMPDIR", "HWLOC_COMPONENTS", "FROM_PROFILE", "FROM_AGENT")},
    "tmpdir_exists": any(os.path.isdir(value) for name, value in os.environ.items() if name == "TMPDIR"),
}
# A file for each rank: launchers interleave long lines.
Path(f"{sys.argv[1]}.{world.rank}.new").write_text(json.dumps(found))
os.rename(f"{sys.argv[1]}.{world.rank}.new", f"{sys.argv[1]}.{world.rank}.json")
order = Path(sys.argv[1])
while not order.exists() or not order.read_text():
    time.sleep(0.05)
if order.read_text() == "raise":
    raise RuntimeError("as ordered")
world.Barrier()
