"""Real OOM kills under cgroup v2."""

import re
from pathlib import Path

import pytest

from harness import run, shell
from system.test_history import GROWING


@pytest.mark.parametrize(
    ("taker", "victim", "holder"),
    [
        ("rank", r"rank 1 on head \(python", "2 ranks"),
        ("worker", "a worker of rank 1 on head", "1 worker"),
        ("files", r"rank \d on head", "/dev/shm"),
    ],
)
def test_an_oom_kill_is_told_with_who_had_the_memory(memory_cgroup, taker, victim, holder):
    assert (memory_cgroup / "memory.max").exists()
    Path("job.py").write_text(GROWING)
    line = f"mpilaunch --verify never mpirun --oversubscribe -n 2 python -m mpi4py job.py {taker}"
    as_alice = "setpriv --reuid alice --regid alice --clear-groups"
    script = f"echo $$ >{memory_cgroup}/cgroup.procs; exec {as_alice} {line}"
    job = shell(script, env={"HOME": "/mnt/home/alice", "USER": "alice"}).wait()
    story = run("mpilaunch explain --job last", user="alice").quietly_succeeds().out
    for told in (job.err, story):
        assert re.search(rf"(it killed|ended then was) {victim}", told), told
        assert re.search(rf"held by {holder}[^(]*\(\d\d\d?(\.\d)? MiB\)", told), told
        growth = r"had [\d.]+ MiB of the 256 MiB that the job may use, and was growing by [\d.]+ .iB each"
        assert re.search(growth, told) if taker != "files" else "keep less in /dev/shm" in told, told
