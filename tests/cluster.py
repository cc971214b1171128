"""Two compute nodes inside a sandbox, with a real sshd and a real Slurm.

Each node has its own processes, network, host name, /tmp and /dev/shm. All of them see /mnt.
The Slurm is the system's, or the one under the prefix that MPILAUNCH_TEST_SLURM names.
"""

import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import harness
from harness import Job, until, write
from sandbox import OTHER_SLURM, USERS, mount, replace

NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12"}
SLURM = Path("/mnt/slurm")
_FREEZER = Path("/sys/fs/cgroup/freezer")
_DAEMONS = ("tini", "sshd", "munged", "slurmd")
_START_MUNGE = f"munged -f --key-file {SLURM}/munge.key --log-file /run/munge/log --seed-file /run/munge/seed"
_SLURMCTLD_PORT = 6817
_SSH_CONFIG = """\
IdentityFile ~/key
# Two logins that both had to note a new host would race to make ~/.ssh, and the loser would say so.
GlobalKnownHostsFile /mnt/ssh/known_hosts
LogLevel error
BatchMode yes
# The default key exchange is post-quantum, and takes most of the time of a login.
KexAlgorithms curve25519-sha256
"""
# From 23.11, Slurm sets these in every allocation. Its value for the last four is --external-launcher, which an older
# srun rejects. That option lets a step overlap the others, so --overlap stands in for it.
_NEWER_VARIABLES = {
    "HYDRA_BOOTSTRAP": "slurm",
    "I_MPI_HYDRA_BOOTSTRAP": "slurm",
    "HYDRA_LAUNCHER_EXTRA_ARGS": "--overlap",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "--overlap",
    "OMPI_MCA_plm_slurm_args": "--overlap",
    "PRTE_MCA_plm_slurm_args": "--overlap",
}


@contextmanager
def cgroup():
    """A freezer cgroup for Slurm's process tracking, or None where the kernel has only cgroup v2.

    Cgroups outlive namespaces, so this is entered outside the sandbox.
    """
    path = _FREEZER / f"mpilaunch-test-{os.getpid()}" if os.access(_FREEZER, os.W_OK) else None
    try:
        yield path
    finally:
        deadline = time.monotonic() + harness.PATIENCE
        while path and path.exists() and time.monotonic() < deadline:
            for directory, _, _ in os.walk(path, topdown=False):
                with suppress(OSError):
                    os.rmdir(directory)


def _sh(script):
    subprocess.run(["bash", "-ec", script], check=True, env=harness.environment())


def _is_listening(port):
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in psutil.net_connections("tcp"))


def _add_newer_variables():
    """Have an older Slurm's sbatch and salloc set the variables of a current one."""
    version = subprocess.getoutput("dpkg-query -Wf '${Version}' slurm-client")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= (23, 11):
        return
    exports = " ".join(f'{name}="${{{name}-{value}}}"' for name, value in _NEWER_VARIABLES.items())
    for command in ("sbatch", "salloc"):
        real = shutil.copy(f"/usr/bin/{command}", SLURM)
        script = write(SLURM / f"{command}.sh", f'#!/bin/bash -p\nexport {exports}\nexec {real} "$@"\n')
        mount("--bind", script, f"/usr/bin/{command}")


def _put_other_slurm_in_place():
    # Open MPI puts its own directory, /usr/bin, first on PATH, and a login has nothing else.
    for command in Path(OTHER_SLURM, "bin").iterdir():
        if Path("/usr/bin", command.name).exists():
            mount("--bind", command, f"/usr/bin/{command.name}")
    # For --export=NONE slurmd runs `su -`, which PAM refuses without a shadow entry. Slurm then holds the job.
    replace("/etc/pam.d/su-l", "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session")))


class Cluster:
    def __init__(self, freezer):
        self.freezer = freezer
        self.pids = {}
        replace("/etc/hosts", "127.0.0.1 localhost\n10.77.0.1 head\n" + "".join(f"{a} {n}\n" for n, a in NODES.items()))
        replace("/etc/ssh/ssh_config", _SSH_CONFIG)
        _sh(f"mkdir -p {SLURM}/etc; mount --bind {SLURM}/etc /etc/slurm")
        _put_other_slurm_in_place() if OTHER_SLURM else _add_newer_variables()
        _sh("ip link add br0 type bridge; ip addr add 10.77.0.1/24 dev br0; ip link set br0 up")
        for name, address in NODES.items():
            self._boot(name, address)

    def _boot(self, name, address):
        mounts = "; ".join(f"mount -t tmpfs -o mode=1777 tmpfs {path}" for path in ("/tmp", "/var/tmp", "/dev/shm"))
        script = f"{mounts}; hostname {name}; echo up; exec tini -- sleep infinity"
        node = Job(["unshare", "--pid", "--net", "--uts", "--ipc", "--fork", "--mount-proc", "sh", "-ec", script])
        node.says("up")
        self.pids[name] = psutil.Process(node.pid).children()[0].pid
        _sh(f"ip link add {name} type veth peer name eth0 netns {self.pids[name]}; ip link set {name} master br0 up")
        self.on(name, f"ip link set lo up; ip addr add {address}/24 dev eth0; ip link set eth0 up").succeeds()

    def add_login_node(self):
        """After start_slurm. Unlike the head, it does not see the compute nodes' processes."""
        with open("/etc/hosts", "a") as hosts:
            hosts.write("10.77.0.10 login\n")
        self._boot("login", "10.77.0.10")
        # Slurm takes a job's submitting host from the munged that vouches for it.
        self._start_own_munged("login")

    def _start_own_munged(self, name):
        self.on(name, f"mount -t tmpfs -o mode=755 tmpfs /run/munge && {_START_MUNGE}").succeeds()

    def on(self, name, script, user="root", stack="ompi4", env=None):
        """Start a shell line on a node (None is the head), in the working directory that all nodes share."""
        if not name:
            return harness.shell(script, stack, user, env)
        become = [] if user == "root" else ["-S", str(USERS[user]), "-G", str(USERS[user])]
        enter = ["nsenter", "-t", str(self.pids[name]), "-m", "-u", "-n", "-p", "-i", *become]
        variables = {"HOME": f"/mnt/home/{user}", "USER": user, **(env or {})}
        return Job([*enter, "bash", "-c", f"cd /mnt/work; {script}"], stack, env=variables)

    def listen(self, name):
        """Another user's TensorBoard, as far as hwloc can tell."""
        code = "import socket, signal; s = socket.create_server(('127.0.0.1', 6006)); print(1, flush=True)"
        self.on(name, f'exec python -c "{code}; signal.pause()"', "bob").says("1")

    def hangs(self, name, program):
        until(lambda: program in self.on(name, "ss -Htp dport = :6006").wait().out, self.leftovers)

    def _all_processes(self, name):
        namespace = os.readlink(f"/proc/{self.pids[name]}/ns/pid")
        found = []
        for process in psutil.process_iter(["name", "cmdline"]):
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace and harness.alive(process.pid):
                    found.append(process)
        return found

    def daemon(self, name, program):
        return next(each for each in self._all_processes(name) if each.info["name"] == program)

    def processes(self, name):
        found = self._all_processes(name)
        return [p for p in found if p.info["name"] not in _DAEMONS and p.info["cmdline"] != ["sleep", "infinity"]]

    def files(self, name):
        return harness.files(f"/proc/{self.pids[name]}/root")

    def leftovers(self):
        return [
            f"{name}: {each}"
            for name in NODES
            for each in [process.info["name"] for process in self.processes(name)] + self.files(name)
        ]

    def becomes_clean(self):
        until(lambda: not self.leftovers(), self.leftovers)

    def start_sshd(self):
        _sh("mkdir -p /mnt/ssh /run/sshd; for key in host user; do ssh-keygen -qN '' -t ed25519 -f /mnt/ssh/$key; done")
        for user in ("root", *USERS):
            _sh(f"install -o {user} -m 600 /mnt/ssh/user /mnt/home/{user}/key")
        settings = "HostKey /mnt/ssh/host\nAuthorizedKeysFile /mnt/ssh/user.pub\nStrictModes no\nPidFile none\n"
        write("/mnt/ssh/config", settings)
        write("/mnt/ssh/known_hosts", "* " + Path("/mnt/ssh/host.pub").read_text())
        for name in NODES:
            server = self.on(name, "exec /usr/sbin/sshd -D -e -f /mnt/ssh/config")
            until(lambda: "listening" in server.err, server)  # noqa: B023
        return self

    def start_slurm(self, *lines, slurmd_environment=None, affinity=False, nodes="NodeName=n[1-2]"):
        tracking = "cgroup" if self.freezer else "linuxproc"
        # Only the backfill scheduler starts a heterogeneous job, and by default it runs every 30 seconds.
        settings = f"""ClusterName=lab SlurmctldHost=head SlurmUser=root StateSaveLocation={SLURM}/state
            SlurmdSpoolDir={SLURM}/%n SlurmdPidFile={SLURM}/%n.pid SlurmctldPidFile={SLURM}/head.pid
            SlurmdLogFile={SLURM}/%n.log SlurmctldLogFile={SLURM}/head.log ProctrackType=proctrack/{tracking}
            TaskPlugin=task/{"affinity" if affinity else "none"} MpiDefault=none
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides ReturnToService=2 KillWait=15 MailProg=/bin/true
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1"""
        hardware = [
            f"{nodes} CPUs={2 if affinity else 4} RealMemory=4000",
            "PartitionName=main Nodes=ALL Default=YES State=UP",
        ]
        _sh(f"mkdir -p /run/munge {SLURM}/{{state,n1,n2,node1,node2}}")
        write(SLURM / "etc/slurm.conf", "\n".join([*settings.split(), *hardware, *lines, ""]))
        write(SLURM / "etc/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        _sh(f"mungekey -c -k {SLURM}/munge.key; {_START_MUNGE}; slurmctld")
        # A slurmd that finds no controller sleeps for a second before it tries again.
        until(lambda: _is_listening(_SLURMCTLD_PORT), self.logs)
        for name in NODES:
            # Each node needs its own munged, or the second to check a step's credential would see a replay.
            self._start_own_munged(name)
            start = ""
            if self.freezer:  # each node sees a part of the real hierarchy as the whole of it
                (self.freezer / name).mkdir(parents=True)
                start = f"mount --bind {self.freezer / name} {_FREEZER}; "
            self.on(name, start + "slurmd", env=slurmd_environment).succeeds()
        until(lambda: harness.run("sinfo -h -t idle -o %D").out == "2\n", self.logs)
        return self

    def logs(self):
        return "\n".join(path.read_text()[-2000:] for path in SLURM.glob("*.log"))
