"""Faults in choosing a launcher, and in giving a framework's ranks their variables."""

from mpilaunch.model.catalogue.rule import Rule

RULES = {
    "program-unclear": Rule(
        "`mpilaunch -n` does not know which launcher to take.",
        "The program shows no sign of MPI or of a training framework, or it shows signs of both.",
        "add --as mpi or --as torch",
    ),
    "launcher-missing": Rule(
        "`mpilaunch -n` finds no launcher that fits the program.",
        "Its MPI library was installed without one, or no launcher here can reach other nodes.",
        "install the library's mpirun, or name one with --set launcher.command=PATH",
    ),
    "torch-env-missing": Rule(
        "A PyTorch or JAX program fails at once, for lack of RANK, MASTER_ADDR or a coordinator.",
        "Only torchrun sets those variables; plain python, srun and mpirun do not.",
        "start it with `mpilaunch -n auto python SCRIPT`; under srun or mpirun, add --set frameworks.env=torch,jax",
        (
            *(
                f"variable {name} expected, but not set"
                for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
            ),
            *(f"KeyError: '{name}'" for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")),
            "coordinator_address should be defined",
        ),
    ),
    "jax-rank-unknown": Rule(
        "jax.distributed.initialize() finds its coordinator, but not its rank.",
        "JAX reads that only from srun and Open MPI 4.",
        "give it num_processes and process_id from WORLD_SIZE and RANK, or start it with one of those",
        ("Number of processes must be defined", "process id of the current process must be defined"),
    ),
    "ranks-not-joined": Rule(
        "The copies of a training program each work alone, as rank 0 of 1, and the job succeeds.",
        "They never call init_process_group, or Accelerate ignores that group, as it does on CPUs unless told.",
        "start it with `mpilaunch -n`; for Accelerate on CPUs, export ACCELERATE_USE_CPU=true",
    ),
    "allocation-unused": Rule(
        "A program that can run as several ranks leaves nodes, tasks or GPUs of its allocation idle.",
        "A batch script runs once, on the first node, and nothing in it starts the other ranks.",
        "start it with `mpilaunch -n auto`, or ask for less",
    ),
    "rank-variable-set": Rule(
        "With frameworks.env, all ranks get the same RANK, and then wait for ever or each train alone.",
        "A value of yours wins, and RANK was set before the launcher started, as some container platforms do.",
        "unset RANK, WORLD_SIZE and LOCAL_RANK before mpilaunch",
    ),
    "rendezvous-unknown": Rule(
        "With frameworks.env, the ranks wait for rank 0 in the wrong place.",
        "Open MPI and Hydra do not tell a rank where rank 0 runs, and no rank can reserve a port for all nodes.",
        "put mpilaunch in front of the launcher, or give all ranks MASTER_ADDR and MASTER_PORT",
    ),
}
