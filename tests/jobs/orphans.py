"""Leaves multiprocessing workers behind: orphans.py WORK METHOD exit|kill. A worker that finishes writes `done`."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


def finish():
    Path("done").write_text((os.environ.get("STAGED") and Path(os.environ["STAGED"]).read_text()) or "whole")


def sleeps(queue):
    while not Path("go").exists():
        time.sleep(0.7)
    finish()


def waits_with_limit(queue):
    event = multiprocessing.Event()
    while not Path("go").exists():
        event.wait(0.7)
    finish()


def waits_for_alarm(queue):
    event = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: Path("go").exists() and event.set())
    signal.setitimer(signal.ITIMER_REAL, 2, 2)
    event.wait()
    signal.setitimer(signal.ITIMER_REAL, 0)
    finish()


def waits_for_server(queue):
    socket.create_connection(("127.0.0.1", 7700)).recv(1)
    finish()


def waits_for_child(queue):
    subprocess.run(["sh", "-c", "until [ -e go ]; do sleep 0.05; done"], check=True)
    finish()


def has_busy_thread(queue):
    thread = threading.Thread(target=sleeps, args=(queue,))
    thread.start()
    thread.join()


def feeds(queue):
    while not Path("go").exists():
        time.sleep(0.7)
    queue.put("item")


def is_fed(queue):
    queue.get()
    finish()
    queue.get()


def starves(queue):
    queue.get()


def begin(work, queue, started):
    started.release()
    globals()[work](queue)


if __name__ == "__main__":
    works, method, ending = sys.argv[1:]
    context = multiprocessing.get_context(method)
    queue, started = context.SimpleQueue(), context.Semaphore(0)
    for work in works.split(","):
        worker = context.Process(target=begin, args=(work, queue, started))
        worker.start()
        started.acquire()
        print("worker", worker.pid, flush=True)
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)
