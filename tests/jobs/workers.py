"""Starts multiprocessing workers and a plain forked child, and waits to be killed."""

import multiprocessing
import os
import sys
import time


def work():
    os.write(1, f"worker {os.getpid()}\n".encode())
    time.sleep(600)


if __name__ == "__main__":
    if os.fork() == 0:
        os.write(1, f"forked {os.getpid()}\n".encode())
        time.sleep(600)
    for _ in range(2):
        multiprocessing.get_context(sys.argv[1]).Process(target=work).start()
    os.write(1, f"parent {os.getpid()}\n".encode())
    time.sleep(600)
