"""Other nodes are asked in the way that the launcher has reached them. Plain ssh does not get there."""

import pytest

from cluster import Cluster
from harness import write
from sandbox import STACKS, replace

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --set watch.silence=1s --set watch.deadlock=end"
MPIRUN = "mpirun --bind-to none -H n1,far"
LAUNCHES = {
    "option": ("ompi4", f"{WRAP} {MPIRUN} --mca plm_rsh_agent $PWD/agent"),
    "ssh-with-options": ("ompi4", f"{WRAP} {MPIRUN} --mca plm_rsh_agent 'ssh -F config'"),
    "file": ("ompi4", f"mkdir ~/.openmpi; echo plm_rsh_agent=$PWD/agent >~/.openmpi/mca-params.conf; {WRAP} {MPIRUN}"),
    "variable": ("ompi5", f"PRTE_MCA_plm_ssh_agent=$PWD/agent {WRAP} {MPIRUN}"),
    "hydra": ("mpich", f"{WRAP} mpiexec -launcher ssh -launcher-exec $PWD/agent -hosts n1,far -n 2"),
    "script": ("mpich", f"HYDRA_LAUNCHER_EXEC=$PWD/agent {WRAP} sh -c '\"$@\"; exit' - mpiexec -hosts n1,far -n 2"),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_deadlock_behind_the_launchers_own_remote_shell_is_found(freezer, name):
    cluster = Cluster(freezer).start_sshd()
    with open("/etc/ssh/ssh_config") as usual:
        write("config", f"{usual.read()}Host far\nHostName n2\n")
    replace("/etc/ssh/ssh_config", "BatchMode yes\n")  # so it has no key
    write("agent", '#!/bin/sh\nssh -F config "$@"\n')
    stack, launch = LAUNCHES[name]
    job = cluster.on("n1", f"{launch} {STACKS}/{stack}/bin/python $JOBS/faults.py deadlock", "alice", stack).wait(30)
    assert job.status == 124 and "rank 1 is in Recv" in job.err and "rank 1 on n2\n" in job.err, job
    assert "unknown" not in job.err, job
    cluster.becomes_clean()
