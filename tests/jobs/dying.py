"""Leaves an orphan whose first thread has ended: it has a name, but no argv and no environment.

That is how orted looks on its way out. Arguments: the name, and a command to wait for, if it is ever to end.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

orphan = os.fork()
if orphan:
    while Path(f"/proc/{orphan}/cmdline").read_bytes():
        time.sleep(0.001)
else:
    Path("/proc/self/comm").write_text(sys.argv[1])
    wait = subprocess.Popen(sys.argv[2:]).wait if sys.argv[2:] else threading.Event().wait
    threading.Thread(target=lambda: os._exit(wait())).start()
    ctypes.CDLL(None).pthread_exit(None)
