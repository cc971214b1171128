"""mpilaunch without its watch, for the benchmark. The product has no such switch."""

from mpilaunch.agent import aftermath
from mpilaunch.cli import main

assert aftermath.FollowedJob.make_watch
aftermath.FollowedJob.make_watch = lambda *_: None
main()
