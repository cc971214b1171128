"""What a library's message says of this job: the numbers that disagree, the address, and whose setting mends it.

The catalogue's phrases only tell which rule a passage belongs to. A reading takes the particulars out of it.
"""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from mpilaunch.explain import signals

_ADDRESS = r"[\w.:%-]{1,64}"
_LOOPBACK = r"localhost|127\.[\d.]+|::1"
_SIZE = r"[\d.]+ \w+"
_GLOO = r"(?:[Gg]loo.*?(?:remote=|connect )\[(?P<address>{})\])"
_STORE = (
    r"(?:trying to connect to|any network address of|validate to host|failed to connect to|server socket on|remote=)"
    r" ?[(\[]?(?P<address>{})\]?(?:, |:)(?P<port>\d+)"
)
_SHARED = "an interface that all nodes share; `ip -br addr` lists them"
_SPLIT_IT = "send it in parts, or as fewer elements of a larger datatype; in mpi4py, use mpi4py.util.pkl5"
_FREE_THEM = "free each communicator that the program makes in a loop, or make it once"


class Reading(NamedTuple):
    pattern: str  # its groups fill in the message and the fix
    message: str
    fix: str = ""  # in place of the rule's


# For each rule, the first that fits is taken.
_READINGS: dict[str, tuple[Reading, ...]] = {
    "rendezvous-failed": (
        Reading(
            r"after (?P<seconds>\d+) seconds waiting for clients\. (?P<joined>\d+)/(?P<size>\d+) clients joined",
            "the program expects {size} ranks, and {joined} had joined after {seconds} s",
            "start {size} ranks, all with the same MASTER_ADDR and MASTER_PORT; or correct the world size",
        ),
        Reading(
            r"world_size=(?P<size>\d+), (?:num_workers_joined|worker_count)=(?P<joined>\d+)",
            "the program expects {size} ranks, and {joined} had joined",
            "start {size} ranks, all with the same MASTER_ADDR and MASTER_PORT; or correct the world size",
        ),
        Reading(
            _STORE.format(_LOOPBACK),
            "no rendezvous answered at {address}:{port}, which is the rank's own node",
            "on several nodes, set MASTER_ADDR to the name of rank 0's node; on one, see why rank 0 did not start",
        ),
        Reading(
            _STORE.format(_ADDRESS),
            "no rendezvous answered at {address}:{port}",
            "see that rank 0 runs on {address} (MASTER_ADDR), and that the other nodes may connect to its port {port}",
        ),
    ),
    "hostname-unresolvable": (
        Reading(
            _GLOO.format(_LOOPBACK),
            "Gloo tried to reach another rank at {address}, which is the rank's own node",
            f"set GLOO_SOCKET_IFNAME to {_SHARED}",
        ),
        Reading(
            rf"network addresses of \((?P<address>{_ADDRESS}), \d+\) cannot be retrieved",
            "the name {address}, at which the ranks are to meet, does not resolve",
            "give MASTER_ADDR an IP address, or put {address} in /etc/hosts on every node",
        ),
    ),
    "peers-unreachable": (
        Reading(
            _GLOO.format(_ADDRESS),
            "Gloo could not reach another rank at {address}",
            f"set GLOO_SOCKET_IFNAME to {_SHARED}",
        ),
        Reading("[Gg]loo", "Gloo could not connect the ranks", f"set GLOO_SOCKET_IFNAME to {_SHARED}"),
        Reading(
            rf"(?:NCCL|socket\w+Connect).*?[Cc]onnect(?:ion)? to (?P<address>{_ADDRESS})<",
            "NCCL could not reach another rank at {address}",
            f"set NCCL_SOCKET_IFNAME to {_SHARED}",
        ),
        Reading("NCCL|socket\\w+Connect", "NCCL could not connect the ranks", f"set NCCL_SOCKET_IFNAME to {_SHARED}"),
        Reading(
            r"UCX.*?dest_addr=(?P<address>[\d.]+)",
            "UCX could not reach another rank at {address}",
            f"set UCX_NET_DEVICES to {_SHARED}",
        ),
        Reading(
            rf"btl_tcp.*?connect\(\) to (?P<address>{_ADDRESS}) failed",
            "Open MPI could not reach another rank at {address}",
            f"set OMPI_MCA_btl_tcp_if_include to {_SHARED}",
        ),
        Reading(
            _STORE.format(_ADDRESS),
            "the rendezvous at {address}:{port} could not be reached",
            "set MASTER_ADDR to an address of rank 0's node that the others can reach, and open its port {port}",
        ),
    ),
    "wrong-interface": (
        Reading(
            r"connect\(\) to (?P<address>[\d.]+):\d+ failed",
            "Open MPI could not reach another rank at {address}",
            f"set OMPI_MCA_btl_tcp_if_include to {_SHARED}",
        ),
    ),
    "no-such-device": (
        Reading(
            r"Unable to find address for: (?P<name>[\w.:@-]+)",
            "Gloo was told to use {name}, and the node has no such interface with an address",
            f"unset GLOO_SOCKET_IFNAME, or set it to {_SHARED}",
        ),
    ),
    "master-port-in-use": (
        Reading(
            r"(?:port: |bind to \S+:)(?P<port>\d+)\b.*?(?:EADDRINUSE|ddress already in use)",
            "the rendezvous could not listen on port {port}, which another process has",
        ),
    ),
    "mpi-limit": (
        Reading(
            r"Too many communicators \(0/(?P<limit>\d+) free",
            "the program has used up all {limit} communicators that this MPI allows a process",
            _FREE_THEM,
        ),
        Reading(
            r"Too many communicators|MPI_Comm_(?:dup|split|create)",
            "MPI could make no further communicator",
            _FREE_THEM,
        ),
        Reading(
            r"Invalid tag, value is (?P<tag>\d{5,})",
            "the tag {tag} is above this MPI's limit",
            "keep tags below the attribute MPI_TAG_UB; every MPI allows 32767",
        ),
        Reading(
            r"(?:Negative count, value is|integer) (?P<count>-?\d+)",
            "the count {count} has overflowed: a message can have 2147483647 elements",
            _SPLIT_IT,
        ),
        Reading(
            "too large to convert to int|Negative size passed|MPI_ERR_ARG",
            "a message seems to have passed MPI's limit of 2147483647 elements, or a pickle of as many bytes",
            _SPLIT_IT,
        ),
    ),
    "mpi-misuse": (
        Reading(
            r"Invalid rank has value (?P<rank>-?\d+) but must be nonnegative and less than (?P<size>\d+)",
            "the program named rank {rank} in a communicator of size {size}",
            "start as many ranks as the program expects, or have it use the communicator's size",
        ),
        Reading(
            r"(?P<sent>\d+) bytes received but buffer size is (?P<room>\d+)",
            "a message of {sent} bytes came to a buffer of {room}",
            "give the sender and the receiver the same count and datatype",
        ),
    ),
    "not-enough-slots": (
        Reading(r"to satisfy the (?P<ranks>\d+) slots", "Open MPI counts fewer slots than the {ranks} ranks asked for"),
    ),
    "slurm-request-refused": (
        Reading(
            r"Only allocated (?P<has>\d+) nodes asked for (?P<wants>\d+)",
            "srun asks for {wants} nodes, but the job has {has}",
            "give sbatch --nodes={wants}, or srun --nodes={has}",
        ),
    ),
    "gpu-out-of-memory": (
        Reading(
            rf"allocate (?P<wants>{_SIZE})\. GPU (?P<gpu>\d+) has a total capac\w+ of (?P<total>{_SIZE})"
            rf" of which (?P<free>{_SIZE}) is free",
            "PyTorch asked GPU {gpu} for {wants}, and {free} of its {total} were free",
        ),
    ),
    "fatal-signal": (
        Reading(
            "Illegal instruction|SIGILL",
            f"a process died of SIGILL: {signals.FATAL[signal.SIGILL].cause}",
            signals.FATAL[signal.SIGILL].fix,
        ),
    ),
    "launcher-ended": (
        Reading(
            r"First task exited (?P<seconds>\d+)s ago",
            "srun killed the remaining tasks, since another had finished {seconds} s before (--wait, or WaitTime)",
            "give srun --wait=0, if some tasks are meant to run for longer than others",
        ),
        Reading(
            r"(?:Timeout:|TIMEOUT =) (?P<seconds>\d+)",
            "mpirun killed the ranks at its own time limit of {seconds} s",
            "raise or remove mpirun's --timeout, or MPIEXEC_TIMEOUT",
        ),
    ),
    "scheduler-ended": (
        Reading(
            r"(?:JOB|STEP) (?P<job>\d+)\S* ON \S+ CANCELLED AT (?P<time>\S+) DUE TO TIME LIMIT",
            "Slurm ended job {job} at {time}, since its time was over",
        ),
        Reading(
            r"(?:JOB|STEP) (?P<job>\d+)\S* ON \S+ CANCELLED AT (?P<time>\S+) DUE TO PREEMPTION",
            "Slurm ended job {job} at {time}, for one of a higher priority",
            "submit it again, with checkpoints and --requeue, or in a partition without preemption",
        ),
        Reading(
            r"(?:JOB|STEP) (?P<job>\d+)\S* ON \S+ CANCELLED AT (?P<time>\S+) DUE TO NODE FAILURE",
            "Slurm ended job {job} at {time}, since one of its nodes had failed",
            "submit it again; `sinfo -R` names the nodes that are down",
        ),
        Reading(
            r"(?:JOB|STEP) (?P<job>\d+)\S* ON \S+ CANCELLED AT (?P<time>\S+) DUE TO JOB REQUEUE",
            "Slurm ended job {job} at {time}, to start it again",
            "see with `squeue -j {job}` whether it has; it needs a checkpoint to go on from",
        ),
        Reading(
            r"Node failure on (?P<host>\S+)",
            "Slurm ended the job, since its node {host} had failed",
            "submit it again, with --exclude={host}",
        ),
    ),
    "ended-from-outside": (
        Reading(
            r"Received (?:Signals\.)?(?P<signal>\w+) death signal", "torchrun got signal {signal}, and ended its ranks"
        ),
        Reading(
            r"JOB (?P<job>\d+) ON \S+ CANCELLED AT (?P<time>\S+)",
            "job {job} was cancelled at {time}",
            "`sacct -j {job} -o State%30` names the user who did it",
        ),
    ),
}


def of(rule: str, passage: str) -> Reading | None:
    """Return the reading of that passage, filled in. The passage is one line, with single spaces."""
    for reading in _READINGS.get(rule, ()):
        if found := re.search(reading.pattern, passage):
            fields = found.groupdict()
            return reading._replace(message=reading.message.format(**fields), fix=reading.fix.format(**fields))
    return None
