"""A pool of workers that ends as it should. The argument is the start method."""

import multiprocessing
import sys

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    # The server then takes a moment to exit, as it does with a large library loaded.
    context.set_forkserver_preload(["slow_exit"])
    with context.Pool(2) as pool:
        print(sum(pool.map(abs, [-40, -2])))
