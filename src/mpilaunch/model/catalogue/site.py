"""Faults of a site's set-up, which its administrator mends."""

from mpilaunch.model.catalogue.rule import Rule

RULES = {
    "profile-skipped": Rule(
        "The site's settings, or a profile that might match this machine, are not used.",
        "The file has a fault.",
        "correct that file, or ask whoever keeps it",
    ),
    "hook-inactive": Rule(
        "The Slurm hooks do not protect this node's jobs, or not fully.",
        "A script is not installed, or slurm.conf lacks a line, or Slurm has not read it yet.",
        "run `mpilaunch slurm install --dir DIR`, and put the lines that it prints in slurm.conf",
    ),
    "hook-failed": Rule(
        "A Slurm hook cannot do its work, so jobs run without it and their files may stay.",
        "Its Python, its profile or its log is broken, or it ran out of time.",
        "see the hooks' log, and `mpilaunch slurm status`",
    ),
    "epilog-skipped": Rule(
        "mpilaunch's epilog is installed, but the scheduler never runs it, so dead jobs' files stay.",
        "PBS runs no epilogue beside a hook for that event, and Flux no housekeeping.d beside a single script.",
        "under PBS, install the hook in its place; under Flux, call it from that script",
    ),
    "node-differs": Rule(
        "A node has another MPI library, launcher or mpilaunch than most, so a job that spans it may fail.",
        "An upgrade missed it, or a file system is not mounted there.",
        "install the same software on every node",
    ),
    "node-cannot-join": Rule(
        "MPI does not start across some nodes, though it may work on each alone.",
        "A node's network, firewall, name or MPI differs from the others'.",
        "take that node out of service, and compare its network and its MPI with another's",
    ),
}
