"""Every kind of launch failure that has a name. Ids are permanent: profiles and scripts use them."""

from __future__ import annotations

from typing import NamedTuple


class Rule(NamedTuple):
    what: str
    fix: str  # a finding replaces this when it can be more exact


RULES = {
    "launcher-mismatch": Rule(
        "The launcher and the program's MPI library come from different MPIs, so each process is rank 0 of 1.",
        "use the mpirun that came with the program's MPI library",
    ),
    "srun-pmi-mismatch": Rule(
        "srun's --mpi plugin is not one that the MPI library speaks: it aborts, or runs singletons.",
        "give srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH, or use mpirun",
    ),
    "singleton-in-slurm-step": Rule(
        "Open MPI 4 takes a plain start in an `srun --pty` shell for a direct launch, and aborts.",
        "unset SLURM_STEP_ID for that command",
    ),
    "nested-mpi-env": Rule(
        "Rank variables inherited from an MPI process break the next launcher or singleton.",
        "start the inner command through mpilaunch, which removes them",
    ),
    "unexpected-size": Rule(
        "The command would not start the number of ranks that --expect names.",
        "correct the launcher's rank count, or --expect",
    ),
    "unverified": Rule(
        "mpilaunch cannot see through the command, so its start-up was not checked.",
        "name the program right after the launcher, or put mpilaunch just before the program",
    ),
    "startup-hang": Rule(
        "MPI_Init did not return within verify.timeout, for no cause that has a name.",
        "look at what the waiting processes are connected to; if the node is only slow, raise verify.timeout",
    ),
    "startup-failure": Rule(
        "A minimal MPI program fails in the job's environment.",
        "correct what MPI's own message names; --verify never runs the job regardless",
    ),
    "nodes-unwrapped": Rule(
        "mpilaunch cannot put itself in front of the ranks on other nodes, so they get no policies and no clean-up.",
        "put mpilaunch inside the launcher, as in `srun mpilaunch PROGRAM`",
    ),
    "run-as-root": Rule(
        "Open MPI's mpirun refuses to run as root.",
        "run as an ordinary user, or add --profile container or --set mpi.allow_root=true",
    ),
    "no-ssh-agent": Rule(
        "Open MPI 4 wants ssh even when everything runs on one node.",
        "install an ssh client, or set OMPI_MCA_plm=^rsh",
    ),
    "tmpdir-too-long": Rule(
        "Unix sockets under TMPDIR exceed 107 bytes, which breaks multiprocessing, PyTorch and Ray.",
        "choose a TMPDIR of at most 73 bytes",
    ),
    "tmpdir-unusable": Rule(
        "The temporary directory is read-only or full, so MPI fails or hangs.",
        "set TMPDIR, or tmpdir.candidates in a profile, to a writable directory with free space",
    ),
    "session-dir-race": Rule(
        "Launches that share a session directory can remove it under each other.",
        "set session_dir.candidates to a writable local directory",
    ),
    "shm-too-small": Rule(
        "/dev/shm is too small or not writable, so the job may die later of a bus error.",
        "enlarge /dev/shm (docker run --shm-size=8g), or free it with `mpilaunch clean`",
    ),
    "shm-leftovers": Rule(
        "Segments of killed jobs stay in /dev/shm and use memory.",
        "run `mpilaunch clean`",
    ),
    "orphan-processes": Rule(
        "Ranks, daemons or workers outlive their job and hold cores, memory and ports.",
        "run `mpilaunch clean`",
    ),
    "hwloc-gl": Rule(
        "hwloc takes any listener on ports 6000-6009, such as TensorBoard, for an X server and waits for it.",
        "keep gl in hwloc.exclude, set HWLOC_COMPONENTS=-gl, or move the listener to another port",
    ),
    "nofile-low": Rule(
        "The limit on open files is too low for many ranks or loader workers.",
        "ask the administrator to raise the hard limit",
    ),
    "memlock-low": Rule(
        "The limit on locked memory is too low for RDMA.",
        "ask the administrator to raise the hard limit",
    ),
    "rank-exception-deadlock": Rule(
        "After an uncaught exception one mpi4py rank waits in MPI_Finalize while the others wait for it.",
        "set python.abort_on_exception in the profile",
    ),
}
# Profiles may name these already, but nothing checks for them.
RESERVED = (
    *("slurm-nested", "slurm-task-count", "mixed-install", "not-enough-slots", "remote-daemon-missing"),
    *("pmix-gds", "pmix-psec", "remove-ipc", "tmpdir-on-nfs", "vader-unlink-warning", "cma-denied"),
    *("wrong-interface", "no-network-interface", "hostname-unresolvable", "master-port-in-use"),
    *("thread-oversubscription", "bound-to-one-core", "oom-kill", "gpu-visibility", "sighup-despite-nohup"),
    *("stdin-swallowed", "eintr-fd-passing"),
)
IDS = (*RULES, *RESERVED)
