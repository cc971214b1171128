"""Times each command line that it reads. It is small, so that its own fork adds next to nothing."""

import json
import os
import sys
import time

for line in sys.stdin:
    argv = json.loads(line)
    began = time.perf_counter()
    pid = os.posix_spawnp(
        argv[0], argv, os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
    )
    _, status, usage = os.wait4(pid, 0)
    print(json.dumps([os.waitstatus_to_exitcode(status), time.perf_counter() - began, usage.ru_maxrss]), flush=True)
