"""Needs a Unix socket under TMPDIR."""

import multiprocessing

if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        print("manager", manager.list([1])[0])
