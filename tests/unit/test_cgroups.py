"""A memory cgroup of version 2, on invented files in the format of the kernel's admin-guide/cgroup-v2.rst."""

import math

import pytest

from mpilaunch.processes.memory_use import MemoryUse
from mpilaunch.system import cgroups, linux

JOB = "/sys/fs/cgroup//system.slice/slurmstepd.scope/job_7"
TASK = f"{JOB}/step_batch/user/task_0"


def events(kills):
    return f"low 0\nhigh 0\nmax 35\noom 1\noom_kill {kills}\noom_group_kill 0\n"


@pytest.fixture
def files(monkeypatch):
    texts = {
        "/proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0\n",
        "/proc/meminfo": "MemTotal:        4194304 kB\nShmem:                 8 kB\n",
        f"{JOB}/memory.max": "1073741824\n",
        f"{JOB}/memory.stat": "anon 8192\nfile 20480\nshmem 4096\nshmem_thp 0\n",
        f"{JOB}/memory.events": events(3),
        f"{JOB}/step_batch/user/memory.max": "1073741824\n",
        f"{TASK}/memory.max": "max\n",
        f"{TASK}/memory.events": events(0),
    }
    monkeypatch.setattr(linux, "read", lambda path, _limit=math.inf: texts.get(path, "").encode())
    return texts


def kill(files):
    memory = MemoryUse()
    memory.step({}, [])
    assert memory.kill is None
    files[f"{TASK}/memory.events"] = events(1)
    memory.note_kills()
    return memory.kill.limit, memory.kill.is_nodes_limit, memory.kill.before.shared


def test_the_limit_is_the_jobs_and_the_kills_are_the_tasks(files):
    assert kill(files) == (2**30, False, 4096)


def test_a_group_without_the_controller_counts_with_the_one_above_it(files):
    del files[f"{TASK}/memory.events"], files[f"{TASK}/memory.max"]
    assert (cgroups.oom_kills(), cgroups.memory_limit()) == (3, 2**30)


def test_a_limit_beyond_the_nodes_memory_is_not_the_one_that_was_met(files):
    files[f"{JOB}/memory.max"] = files[f"{JOB}/step_batch/user/memory.max"] = f"{2**40}\n"
    assert kill(files) == (2**32, True, 8192)
