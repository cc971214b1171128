"""Driving the installed command from outside, inside a sandbox."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sandbox import JOBS, OTHER_SLURM, SLOWDOWN, STACKS, USERS

MPIS = ("ompi4", "ompi5", "mpich")
OPEN_MPIS = MPIS[:2]
MODES = pytest.mark.parametrize("mode", ["", "--exec"], ids=["parent", "exec"])
PATIENCE = 60 * SLOWDOWN
# A test's machine shares no directory with pytest, so it notes the launchers' own glitches in this open file.
_GLITCH_FILE = tempfile.TemporaryFile()  # noqa: SIM115
GLITCHES = _GLITCH_FILE.fileno()
STARTED = []  # the output files of each job that this test has started
# What launchers say now and then of a healthy job, bare too. Each is a whole line, written at once.
_NOISE = re.compile(
    # Open MPI and its child both set the child's process group, and the parent is refused if ssh has started by then.
    r"\[[\w.-]+:\d+\] plm:[rs]sh: Warning: setpgid\(\d+,\d+\) failed in parent .*\n"
    # srun has had to wait for the last job or step to give back its CPUs, or for a node's prolog.
    r"|srun: job \d+ (?:queued and waiting for|has been allocated) resources\n"
    r"|srun: (?:Job \d+ step creation (?:temporarily|still) disabled, retrying|Step created for ).*\n"
)


def printed_to(path):
    """Return what a job has written to that file so far. Read a launcher's output only with this."""
    with suppress(FileNotFoundError):
        return _NOISE.sub("", os.fsdecode(Path(path).read_bytes()))
    return ""


def environment(stack="ompi4", user="root", **more):
    assert (STACKS / stack / "bin/python").exists(), f"{stack} is not installed; run scripts/test"
    base = {
        "PATH": f"{STACKS}/bin:{STACKS}/{stack}/bin:/usr/sbin:/usr/bin:/bin",
        "HOME": f"/mnt/home/{user}",
        "USER": user,
        "JOBS": str(JOBS),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    if OTHER_SLURM:
        assert Path(OTHER_SLURM, "sbin/slurmd").exists(), f"MPILAUNCH_TEST_SLURM: {OTHER_SLURM} has no sbin/slurmd"
        base["PATH"] = base["PATH"].replace(":/usr/sbin:", f":{OTHER_SLURM}/bin:{OTHER_SLURM}/sbin:/usr/sbin:")
        # It may have been built to look for its configuration anywhere.
        base["SLURM_CONF"] = "/etc/slurm/slurm.conf"
    return {name: value for name, value in (base | more).items() if value is not None}


class Job:
    """A command line, split as a shell would but run without one. Its output goes to files, so that
    nothing waits for a descendant that keeps a pipe open."""

    def __init__(self, line, stack="ompi4", user="root", env=None, **popen):
        self.argv = shlex.split(line.replace("$JOBS", str(JOBS))) if isinstance(line, str) else line
        self._files = [tempfile.NamedTemporaryFile("ab", dir="/mnt") for _ in range(2)]  # noqa: SIM115
        if user != "root":
            popen |= {"user": USERS[user], "group": USERS[user], "extra_groups": []}
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], "stderr": self._files[1]}
        self.process = subprocess.Popen(
            self.argv, env=environment(stack, user, **env or {}), start_new_session=True, **streams | popen
        )
        self.pid = self.process.pid
        STARTED.append(self._files)

    @property
    def out(self):
        return printed_to(self._files[0].name)

    @property
    def err(self):
        return printed_to(self._files[1].name)

    @property
    def status(self):
        return self.process.poll()

    @property
    def json(self):
        return json.loads(self.out)

    def wait(self, seconds=PATIENCE):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.status is not None, f"{self!r}\n{subprocess.getoutput('ps -eo pid,ppid,stat,wchan,args')}"
        return self

    def wait_or_kill_mpirun(self):
        """Open MPI 4's mpirun can hang after its ranks have ended, and an mpilaunch inside them leaves it alone."""
        until(lambda: self.status is not None or "Exit code:" in self.err, self)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.count_glitch("wait_or_kill_mpirun", self.status is None)
        if self.status is None:
            below = psutil.Process(self.pid).children(recursive=True)
            assert set(below).isdisjoint(named("python", "mpilaunch")), f"a rank was not ended: {self!r}"
            self.kill_tree()
        return self

    def count_glitch(self, helper, has_fired):
        side = "wrapped" if re.search(r"mpilaunch |\./in-turn ", " ".join(map(str, self.argv))) else "bare"
        os.write(GLITCHES, f"{helper} {side} {int(has_fired)}\n".encode())

    def succeeds(self):
        assert self.wait().status == 0, self
        return self

    def quietly_succeeds(self):
        assert self.succeeds().err == "", self
        return self

    def says(self, text, times=1):
        until(lambda: self.out.count(text) >= times, self)
        return self

    def ranks(self, count):
        """The pids of tests/jobs/hold.py's ranks, once all have passed MPI_Init."""
        self.says("ready", count)
        return [int(pid) for _, pid in sorted(re.findall(r"ready (\d+) (\d+)", self.out))]

    def kill_tree(self):
        tree = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        kill(tree)
        self.wait()

    def __repr__(self):
        return f"{self.argv} -> {self.status}\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-3000:]}"


def run(line, *arguments, **options):
    return Job(line, *arguments, **options).wait()


def shell(script, *arguments, **options):
    return Job(["bash", "-c", script], *arguments, **options)


def until(condition, context="", seconds=PATIENCE):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"gave up waiting: {context() if callable(context) else context}"
        # Many conditions start a program, so asking often during a long wait would take a core from other tests.
        time.sleep(min(0.01 + waited / 10, 0.2))
    return result


def ungarbled(start, *arguments, **options):
    """Start it again after a launcher's own glitch.

    Debian's Open MPI 4 now and then loses a rank's message on its way to mpirun. When two ranks die at once, Hydra
    sometimes fails an assertion, and loses their status. It always does so if it cannot start them.
    """

    def attempt():
        job = start(*arguments, **options).wait()
        said = job.out + job.err
        is_garbled = "show_help.c" in said or ("assert (!closed)" in said and "launch_procs" not in said)
        job.count_glitch("ungarbled", is_garbled)
        return not is_garbled and job

    return until(attempt)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def kill(processes):
    """Stop all before killing any, so that none has time to clean up after another."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    until(lambda: not any(alive(process.pid) for process in processes))


def named(*names):
    others = (p for p in psutil.process_iter(["name"]) if p.pid not in (1, os.getpid()))
    return [p for p in others if p.info["name"] in names and alive(p.pid)]


def files(root=""):
    """What is in the temporary directories, apart from mpilaunch's homes and their caches."""
    walks = (step for top in ("/tmp", "/var/tmp", "/dev/shm") for step in os.walk(root + top))
    found = [f"{parent}/{name}".removeprefix(root) for parent, inner, names in walks for name in inner + names]
    return sorted(path for path in found if not re.search(r"/mpilaunch-\d+(\.\w+)?(/said|/cache(/.*)?)?$", path))


def leftovers(besides=()):
    ours = (1, os.getpid(), *besides)
    others = [p for p in psutil.process_iter(["name"]) if p.pid not in ours and alive(p.pid)]
    return [f"{p.info['name']} {p.pid}" for p in others] + files()


def becomes_clean(besides=()):
    until(lambda: not leftovers(besides), lambda: leftovers(besides))


def add_interface():
    """Open MPI 4 reaches spawned ranks by TCP, and not over loopback."""
    shell(
        "ip link add v0 type veth peer v1; ip addr add 10.77.0.1/24 dev v0; ip link set v0 up; ip link set v1 up"
    ).succeeds()


def silent_listener():
    """Like TensorBoard to an X client: it accepts connections on port 6006 and never answers."""
    return socket.create_server(("127.0.0.1", 6006), backlog=128)


def hanging_on_6006():
    return {c.pid for c in psutil.net_connections("tcp") if c.raddr and c.raddr.port == 6006 and c.pid}


def write(path, text, mode=0o755):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def job_environment(options="", **arguments):
    output = run(f"mpilaunch {options} -- env -0", **arguments).succeeds().out
    return dict(entry.split("=", 1) for entry in output.split("\0") if entry)


def plan(words, **arguments):
    return run(f"mpilaunch --dry-run --json {words}", **arguments).json


def changes(words, **arguments):
    return {change["name"]: change["value"] for change in plan(words, **arguments)["changes"]}


def worlds(job):
    """What the processes of tests/jobs/hello.py and hello.c said: rank, size and the sum of ones."""
    return sorted(tuple(map(int, found)) for found in re.findall(r"rank (\d+) of (\d+) sum (\d+)", job.out))


ONE = [(0, 1, 1)]
TWO = [(0, 2, 2), (1, 2, 2)]


def clean(options="--older-than 0", **arguments):
    return run(f"mpilaunch clean --json {options}", **arguments).quietly_succeeds().json["items"]


def transport(wrapper, stack):
    """The PML and the BTL that Open MPI says it uses between two ranks."""
    verbose = "--mca pml_base_verbose 10 --mca btl_base_verbose 100"
    job = run(f"{wrapper} mpirun {verbose} -n 2 python $JOBS/bulk.py", stack).succeeds()
    pml, btl = (set(re.findall(pattern, job.err)) for pattern in (r"component (\w+) selected\n", r"Using (\w+) btl"))
    return "/".join(sorted(pml) + sorted(btl - {"self"}))
