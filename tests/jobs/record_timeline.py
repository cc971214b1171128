"""Print a timeline of a running job on this node, as JSON: record_timeline.py PID [SECONDS]

The pid is that of its command. It has three snapshots, so many seconds apart. Run it with mpilaunch's own Python.
"""

import json
import sys
import time

from mpilaunch.model import codec
from mpilaunch.model.watch import JobSnapshot, Question
from mpilaunch.system import processes
from mpilaunch.watch import answer

root, pause = int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 2
began, snapshots = time.monotonic(), []
for number in range(3):
    time.sleep(pause if number else 0)
    here = answer.to(Question(stacks=True, takes_lone=True), also=processes.descendants(root))
    snapshots.append(JobSnapshot(round(time.monotonic() - began, 2), (here,)))
print(json.dumps(codec.encode(snapshots), separators=(",", ":")))
