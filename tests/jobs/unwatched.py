"""mpilaunch without its watch, for the benchmark. The product has no such switch."""

from mpilaunch.cli import main
from mpilaunch.supervise import aftermath

assert aftermath.Job.make_watch
aftermath.Job.make_watch = lambda *_: None
main()
