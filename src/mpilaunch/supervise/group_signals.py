"""Telling a signal that was sent to mpilaunch alone from one that was sent to its process group.

The job stays in mpilaunch's group, since a group of its own would break pipelines, Ctrl-Z in scripts
and group-wide STOP and KILL. So it gets a group signal directly, and must not get it again from us.
siginfo does not say how a signal was addressed. A helper process does: it is an idle member of the group
with every signal blocked, and a signal that it has too went to the group.

The helper also shows the job's command line as its own. So `pkill -f train.py`, which signals the job and mpilaunch
one by one, signals the helper too, while `pkill mpilaunch` does not.
"""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Sequence
from contextlib import suppress

from mpilaunch.model import helpers
from mpilaunch.supervise import forks
from mpilaunch.system import linux

# Slurm signals a job's processes one by one, so the helper may get its copy just after ours.
_LAG_SECONDS = 0.02
_ANSWER_SECONDS = 0.5


class GroupSignalDetector:
    def __init__(self, command: Sequence[str]) -> None:
        questions, self._ask = os.pipe()
        self._answers, reply = os.pipe()
        parent = os.getpid()
        self.pid = forks.fork(lambda: _serve(parent, questions, reply, command))
        os.close(questions)
        os.close(reply)
        self._is_dismissed = False

    def saw(self, number: int, sender: int, *, wait: bool = True) -> bool:
        """If the helper has died the answer is no: twice is better than never."""
        with suppress(OSError):
            os.write(self._ask, bytes([number, wait]))
            answer = select.poll()
            answer.register(self._answers, select.POLLIN)
            while not answer.poll(_ANSWER_SECONDS * 1000):
                os.kill(self.pid, signal.SIGCONT)  # the group was stopped, and only we were continued
            return os.read(self._answers, 32) == b"%d" % sender
        return False

    def dismiss(self) -> None:
        if self._is_dismissed:
            return
        self._is_dismissed = True
        os.close(self._ask)
        os.close(self._answers)
        # Only while it is our unreaped child is the pid still the helper's.
        with suppress(ChildProcessError):
            if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _serve(parent: int, questions: int, reply: int, command: Sequence[str]) -> None:
    linux.die_with(parent)
    forks.become_helper(helpers.SIGNAL_DETECTOR, (questions, reply), command)
    while question := os.read(questions, 2):
        number, wait = question
        # Real-time signals queue up, and waiting for each would hold back a long burst.
        seen = signal.sigtimedwait([number], _LAG_SECONDS if wait and number < signal.SIGRTMIN else 0)
        os.write(reply, b"%d" % seen.si_pid if seen else b"no")
