"""mpilaunch without its watch, for the benchmark. The product has no such switch."""

from mpilaunch.agent import aftermath
from mpilaunch.cli import main

assert aftermath.Job.make_watch
aftermath.Job.make_watch = lambda *_: None
main()
