"""Every kind of launch failure that has a name. Ids are permanent: profiles and scripts use them."""

from typing import NamedTuple


class Rule(NamedTuple):
    what: str
    why: str
    fix: str  # a finding replaces this when it can be more exact
    # Phrases in a log, compared without case or spaces; "..." stands for up to 200 characters.
    signs: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # the same, for phrases that have other causes too


RULES = {
    "launcher-mismatch": Rule(
        "Every process is rank 0 of 1 and the job exits 0, or MPI_Init aborts.",
        "The launcher and the program's MPI library come from different MPIs.",
        "use the mpirun that came with the program's MPI library",
        ("suspicious MPI execution environment", "Runtime environment uses unsupported PMI version"),
    ),
    "srun-pmi-mismatch": Rule(
        "Under srun, MPI_Init aborts or the tasks run as singletons.",
        "srun's --mpi plugin is not one that the MPI library speaks.",
        "give srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH, or use mpirun",
        ('direct launched using "srun"', "No PMIx server was reachable"),
    ),
    "singleton-in-slurm-step": Rule(
        "A serial MPI program aborts in an `srun --pty` shell.",
        "Open MPI 4 takes the shell's step variables for a direct launch.",
        "unset SLURM_STEP_ID for that command",
        hints=('direct launched using "srun"',),
    ),
    "slurm-nested": Rule(
        "An srun or sbatch inside a job fails on options that nobody gave it.",
        "It reads the outer job's SLURM_CPU_BIND and SLURM_MEM_PER_ variables as options.",
        "unset those variables before the inner command, but keep the other SLURM_ ones",
        ("CPU binding outside of job step allocation", "SLURM_MEM_PER_NODE are mutually exclusive"),
    ),
    "slurm-task-count": Rule(
        "Lightning trains on one GPU, or waits for ever at its start.",
        "Under Slurm it starts no processes itself, and expects one task for each GPU.",
        "make srun's --ntasks-per-node the number of GPUs, or name the job `interactive`",
        ("in Lightning, but the number of tasks per node configured in SLURM",),
        ("Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/1",),
    ),
    "nested-mpi-env": Rule(
        "A launcher or MPI program that an MPI process starts fails, often without a word.",
        "It inherits the variables that say which rank its parent is.",
        "start the inner command through mpilaunch, which removes them",
        ("does not support recursive calls",),
        ("PMIU_write error; fd=",),
    ),
    "mixed-install": Rule(
        "Open MPI cannot open its own components.",
        "OPAL_PREFIX or the library path leads to parts of another install.",
        "unset OPAL_PREFIX, and keep one MPI in PATH and LD_LIBRARY_PATH",
        ("opal_shmem_base_select failed",),
        ("mca_base_component_repository_open: unable to open...undefined symbol",),
    ),
    "unexpected-size": Rule(
        "The command would not start the number of ranks that --expect names.",
        "The launcher, or its rank count, is missing or wrong.",
        "correct the launcher's rank count, or --expect",
    ),
    "unverified": Rule(
        "The start-up was not checked.",
        "mpilaunch cannot see through a shell script or a container.",
        "name the program right after the launcher, or put mpilaunch just before the program",
    ),
    "startup-hang": Rule(
        "MPI_Init, or hwloc, did not return within verify.timeout.",
        "Something that it talks to does not answer.",
        "look at what the waiting processes are connected to; if the node is only slow, raise verify.timeout",
    ),
    "startup-failure": Rule(
        "A minimal MPI program fails in the job's environment.",
        "The install or a parameter is wrong, in a way that has no rule of its own.",
        "correct what MPI's own message names; --verify never runs the job regardless",
    ),
    "nodes-unwrapped": Rule(
        "The ranks on other nodes get no policies and no clean-up.",
        "mpilaunch cannot put itself in front of them.",
        "put mpilaunch inside the launcher, as in `srun mpilaunch PROGRAM`",
    ),
    "profile-skipped": Rule(
        "The site's settings, or a profile that might match this machine, are not used.",
        "The file has a fault.",
        "correct that file, or ask whoever keeps it",
    ),
    "own-trouble": Rule(
        "The job runs without some or all of mpilaunch's policies.",
        "A step of mpilaunch's own failed or took too long, which is no reason to stop a job.",
        "correct what the message names; if it names a bug, please report it",
    ),
    "filesystem-stalled": Rule(
        "Any program that touches a certain path hangs.",
        "The server of a network or FUSE file system has stopped answering.",
        "have the file system repaired; until then, keep its paths out of PATH, HOME and TMPDIR",
        ("nfs: server...not responding",),
    ),
    "changes-dropped": Rule(
        "The job runs without mpilaunch's policies.",
        "A trial of MPI's start-up failed with the planned changes, and passed without them.",
        "list the changes with --dry-run, and correct the profile key behind the one that MPI names",
    ),
    "run-as-root": Rule(
        "Open MPI's mpirun refuses to start.",
        "It guards against running as root.",
        "run as an ordinary user, or add --profile container or --set mpi.allow_root=true",
        ("has detected an attempt to run as root",),
    ),
    "not-enough-slots": Rule(
        "Open MPI's mpirun refuses the number of ranks.",
        "It allows one rank for each core, and one for each host that is named without a count.",
        "ask for fewer ranks, write HOST:N, or add --set mpi.oversubscribe=true",
        ("There are not enough slots available",),
    ),
    "no-ssh-agent": Rule(
        "Open MPI 4 fails on one node, even as a singleton.",
        "It looks for ssh whether or not it needs it.",
        "install an ssh client, or set OMPI_MCA_plm=^rsh",
        ('"plm_rsh_agent" was set to a path', '"plm_ssh_agent" was set to a path'),
    ),
    "no-home": Rule(
        "Open MPI fails or crashes at its start, as a service or in a container.",
        "HOME is not set; version 4 minds only if the uid has no passwd entry either.",
        "set HOME, even to /",
        ("Unable to get the user home directory",),
    ),
    "remote-daemon-missing": Rule(
        "mpirun cannot start its daemon on another node.",
        "The PATH of a shell that ssh starts there lacks this MPI.",
        "give mpirun --prefix DIR, or call it by its absolute path",
        ("orted: command not found", "prted: command not found", "orted: not found", "prted: not found"),
        ("unable to reliably start one or more daemons",),
    ),
    "pmix-gds": Rule(
        "PMIx reports errors from its data store.",
        "The ranks cannot use the launcher's shared files, as in a container or with another PMIx version.",
        "set PMIX_MCA_gds=hash",
        ("PMIX ERROR...gds_ds12_lock_pthread", "PMIX ERROR...gds_shmem", "PMIX ERROR...gds_ds21_lock_pthread"),
    ),
    "pmix-psec": Rule(
        "PMIx misses a security component, and warns or aborts.",
        "Slurm's PMIx offers munge, which the job's own PMIx lacks.",
        "set PMIX_MCA_psec=native, if the site's rules allow it",
        ("Framework: psec", "pmix_psec_base_open failed", "usable plugins for the PSEC framework"),
    ),
    "shm-too-small": Rule(
        "The job dies of a bus error, or cannot allocate shared memory.",
        "/dev/shm is small (64 MB in many containers), and fills only as pages are touched.",
        "enlarge /dev/shm (docker run --shm-size=8g), or free it with `mpilaunch clean`",
        (
            "unable to allocate shared memory(shm)",
            "insufficient shared memory (shm)",
            "unable to write to file </torch_",
            "Error while creating shared memory segment",
            "not enough space for /dev/shm",
        ),
        ("Bus error",),
    ),
    "shm-leftovers": Rule(
        "/dev/shm runs full in the runs after a killed one.",
        "Segments outlive the processes that made them.",
        "run `mpilaunch clean`",
        hints=("unable to allocate shared memory(shm)", "leaked shared_memory objects to clean up"),
    ),
    "remove-ipc": Rule(
        "Semaphores or segments vanish while the job runs.",
        "systemd-logind removes a user's at the last logout.",
        "run `loginctl enable-linger`, or ask for RemoveIPC=no in logind.conf",
        hints=("SemLock._rebuild...FileNotFoundError", "sem_unlink(name) FileNotFoundError", "semop lock error"),
    ),
    "tmpdir-too-long": Rule(
        "multiprocessing, PyTorch or Ray cannot make a socket.",
        "A socket's path holds 107 bytes, and theirs are under TMPDIR.",
        "choose a TMPDIR of at most 73 bytes",
        ("AF_UNIX path too long", "AF_UNIX path length cannot exceed", "too long for the Unix domain socket"),
    ),
    "tmpdir-unusable": Rule(
        "MPI fails or hangs at its start, or the job cannot write temporary files.",
        "The temporary directory is read-only or full.",
        "set TMPDIR, or tmpdir.candidates in a profile, to a writable directory with free space",
        ("call to mkdir was unable to create", "No usable temporary directory found"),
        ("orte_session_dir failed",),
    ),
    "session-dir-race": Rule(
        "Of many launches at once, one now and then fails to make its session directory.",
        "They share a parent directory, which the first to end removes.",
        "set session_dir.candidates to a writable local directory",
        (
            "call to mkdir was unable to create...Error: No such file or directory",
            "call to mkdir was unable to create...Error: File exists",
        ),
    ),
    "tmpdir-on-nfs": Rule(
        "Workers complain of busy .nfs files as they end; results are not affected.",
        "TMPDIR is on a shared file system.",
        "choose a local TMPDIR, unless other nodes must see it",
        ("Device or resource busy: '.nfs",),
    ),
    "vader-unlink-warning": Rule(
        "Open MPI 4 complains at the end that a segment is missing; results are not affected.",
        "Something removed it first: a cleaning script, or Open MPI itself where there is no /dev/shm.",
        "set TMPDIR=/tmp, and clean with `mpilaunch clean` rather than rm",
        ("System call: unlink(2)...vader_segment",),
    ),
    "cma-denied": Rule(
        "Large messages fail, or print errors.",
        "seccomp or Yama forbids a rank to read another's memory.",
        "set OMPI_MCA_btl_vader_single_copy_mechanism=none, MPIR_CVAR_CH4_CMA_ENABLE=0 or UCX_TLS=^cma",
        (
            "Read -1, expected...errno = 1$",
            "process_vm_readv...Operation not permitted",
            "process_vm_readv failed (errno 1)",
        ),
    ),
    "hwloc-gl": Rule(
        "MPI hangs at its start without a word, or prints X errors.",
        "hwloc takes any listener on ports 6000-6009, such as TensorBoard, for an X server.",
        "keep gl in hwloc.exclude, set HWLOC_COMPONENTS=-gl, or move the listener to another port",
        hints=("Authorization required, but no authorization protocol specified", "No protocol specified"),
    ),
    "wrong-interface": Rule(
        "Ranks on different nodes hang at their first message.",
        "A bridge such as docker0 has the same address on every node.",
        "exclude it: --mca btl_tcp_if_exclude lo,docker0, or set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME",
        ("received unexpected process identifier",),
        ("failed to TCP connect to a peer MPI process", "accepted a TCP connection from what appears to be"),
    ),
    "no-network-interface": Rule(
        "Open MPI fails or hangs, even on one node.",
        "Its processes find each other over TCP, and no interface is up.",
        "run `ip link set lo up`",
        ("No network interfaces were found for out-of-band", "no available interfaces were found after applying"),
    ),
    "hostname-unresolvable": Rule(
        "torchrun, Gloo or MPICH cannot reach its own node.",
        "The host's name resolves to nothing, or to a loopback address that other nodes are given.",
        "put the host's name, with its real address, in /etc/hosts",
        ("gethostbyname failed", "network addresses of...cannot be retrieved (gai error"),
        ("connectFullMesh failed...127.", "Unable to resolve hostname to a (local) address"),
    ),
    "master-port-in-use": Rule(
        "torchrun cannot listen on its rendezvous port.",
        "Another job, or an orphan of one, holds it.",
        "give torchrun another --master-port, or --standalone",
        ("The server socket has failed to listen",),
        ("EADDRINUSE",),
    ),
    "thread-oversubscription": Rule(
        "More ranks are slower than fewer, or threads cannot be made.",
        "Each rank starts a thread for every CPU that it sees.",
        "set OMP_NUM_THREADS to each rank's share, or add --profile gpu-node",
        ("blas_thread_init: pthread_create failed", "libgomp: Thread creation failed"),
    ),
    "bound-to-one-core": Rule(
        "A rank's threads are no faster than one.",
        "Open MPI binds each of one or two ranks to a single core.",
        "give mpirun --bind-to none, or srun -c N",
    ),
    "nofile-low": Rule(
        "A launcher or a DataLoader runs out of descriptors.",
        "The limit on open files is low, and each rank or shared tensor takes some.",
        "raise `ulimit -n`; past the hard limit, ask the administrator",
        ("Too many open files", "system limit on number of pipes", "received 0 items of ancdata"),
    ),
    "memlock-low": Rule(
        "RDMA cannot register memory.",
        "The limit on locked memory is low inside the ranks.",
        "raise `ulimit -l`; past the hard limit, ask the administrator",
        ("ibv_reg_mr...Cannot allocate memory", "ibv_create_cq...Cannot allocate memory"),
    ),
    "oom-kill": Rule(
        "A process is killed by signal 9, and the others may hang.",
        "The job's memory, which includes its files in /dev/shm, reached its limit.",
        "ask for more memory, or use fewer ranks or loader workers",
        ("oom_kill event", "oom-kill event", "Out of memory: Killed process"),
        ("exited on signal 9 (Killed)", "exitcode: -9", "killed by signal: Killed", "EXIT STRING: Killed (signal 9)"),
    ),
    "gpu-visibility": Rule(
        "NCCL finds two ranks on one GPU, or a rank asks for a GPU that is not there.",
        "There are more ranks on the node than visible GPUs, or all ranks take the first.",
        "start one rank for each GPU in CUDA_VISIBLE_DEVICES, and choose the device by local rank",
        ("Duplicate GPU detected", "invalid device ordinal"),
    ),
    "orphan-processes": Rule(
        "Cores, memory, GPUs or ports stay taken after a job was killed.",
        "Ranks, daemons and workers have process groups of their own, and outlive it.",
        "run `mpilaunch clean`",
    ),
    "rank-exception-deadlock": Rule(
        "One traceback, and then the job hangs.",
        "That mpi4py rank waits in MPI_Finalize while the others wait for it.",
        "add --set python.abort_on_exception=true",
    ),
    "sighup-despite-nohup": Rule(
        "A torchrun job ends at logout, although it was started with nohup.",
        "torchrun installs its own handler for SIGHUP.",
        "start it in tmux, or with setsid",
        ("SignalException: Process...got signal: 1$",),
    ),
    "stdin-swallowed": Rule(
        "A `while read` loop ends after its first launch, or a background job stops.",
        "Launchers read stdin, to pass it to rank 0.",
        "add </dev/null to the launcher's line",
    ),
    "eintr-fd-passing": Rule(
        "A DataLoader fails with an interrupted system call.",
        "Python 2 does not retry after a signal.",
        "use Python 3",
        ("rebuild_storage_fd...Interrupted system call",),
    ),
    "fatal-signal": Rule(
        "The job's command died of a signal.",
        "It crashed, passed a limit, or was killed.",
        "for a crash, run it again with PYTHONFAULTHANDLER=1 or under gdb",
        hints=("Segmentation fault", "Illegal instruction"),
    ),
    "rank-failed": Rule(
        "One rank dies, and the others wait for it or die of its loss.",
        "It crashed, raised an exception, exited early or was killed.",
        "look for the fault in that rank; watch.rank_failure=end keeps the others from waiting for it",
    ),
    "deadlock": Rule(
        "The job hangs, though its ranks may keep their cores busy.",
        "Every rank waits for another, as when they call different collectives.",
        "make the odd ranks' calls match the others'; --set watch.deadlock=end ends such a job",
    ),
    "time-limit": Rule(
        "The job was ended by --timeout.",
        "It is slow, or its ranks wait for each other.",
        "look at where each process was; if it was only slow, raise --timeout",
    ),
    "stalled": Rule(
        "The job was ended by --stall-timeout.",
        "It used next to no CPU and did no I/O for that long.",
        "look at where each process was waiting; if it may wait that long, raise --stall-timeout",
    ),
}
