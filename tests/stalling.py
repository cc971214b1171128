"""A file system that stops answering on demand, as NFS does."""

import os
import signal

from harness import Job, until

STALLED = "/mnt/scratch"


def serve(path=STALLED):
    """Mount a file system that stalls when the returned server gets SIGSTOP."""
    back = f"/mnt/back-{os.urandom(3).hex()}"
    for directory in (back, path):
        os.makedirs(directory, exist_ok=True)
    before = os.stat(path).st_dev
    # With a cache, a call would hang or not, by the age of the last one.
    server = Job(f"bindfs -f -o attr_timeout=0,entry_timeout=0 {back} {path}")
    until(lambda: os.stat(path).st_dev != before, server)
    return server


def stall(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED)
