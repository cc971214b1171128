"""Invented answers of 100,000 ranks on 1,000 nodes, from their lines of output to a printed verdict.

Prints the seconds that one question takes to merge, and the number of lines of the finding.
"""

import time

from mpilaunch.model.watch import Activity, Answer, Frame, JobSnapshot, JoinState, RankView
from mpilaunch.nodes import ask, remote
from mpilaunch.watch import policy

NODES, PER_NODE = 1000, 100
SIZE = NODES * PER_NODE
TRUNK = tuple(Frame(f"layer{depth}", "/home/someone/project/model.py", 10 * depth) for depth in range(1, 11))


def view(rank):
    call = "Recv" if rank == SIZE - 1 else "Barrier"
    frames = (*TRUNK, Frame(f"MPI_{call}"))
    known = RankView("launch", rank, SIZE, f"n{rank // PER_NODE}", 1000 + rank, "srun", "MPICH", JoinState.JOINED)
    return known._replace(activity=Activity.WAITING, call=call, where="model.py:100", frames=frames, mark=f"{rank}")


def answer(node):
    return Answer(f"n{node}", tuple(map(view, range(node * PER_NODE, (node + 1) * PER_NODE))))


def received():
    inbox, hosts = remote.Inbox(ask.decode_answer), {f"n{node}" for node in range(NODES)}
    for line in output.splitlines():
        inbox.read(line, hosts)
    return list(inbox.replies.values())


sent = map(answer, range(NODES))
output = "\n".join(line for own in sent for line in remote.reply_lines(ask.encode_answer(own), own.host))
earlier = JobSnapshot(0, received())
began = time.monotonic()
snapshot = JobSnapshot(60, received())
lines = policy.decide([earlier, snapshot], policy.Limits()).verdict.finding.lines()
print(time.monotonic() - began, len(lines))
