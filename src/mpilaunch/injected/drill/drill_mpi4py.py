"""Two ranks of mpi4py, with a planted fault."""

import json
import sys
import threading

import mpi4py

fault = sys.argv[1]
mpi4py.rc.initialize = fault != "describe"

from mpi4py import MPI  # noqa: E402

if fault == "describe":
    library = MPI.Get_library_version().partition("\n")[0].partition(",")[0].strip("\0")
    print("drill:", json.dumps({"MPI": f"{library}, with mpi4py {mpi4py.__version__}"}))
    sys.exit()

world = MPI.COMM_WORLD
world.Barrier()
print("drill: planted", flush=True)
if world.rank == 0:
    world.Barrier()  # deadlock: rank 0
elif fault == "deadlock":
    world.recv(source=0)  # deadlock: rank 1
elif fault == "stuck":
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # stuck: rank 1
else:
    raise RuntimeError("this is only a drill")  # crash: rank 1
