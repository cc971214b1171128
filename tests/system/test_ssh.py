"""What must keep working when mpilaunch reaches other nodes over ssh."""

import os
from pathlib import Path

import pytest

from batch import forget, program, reports
from cluster import Cluster
from harness import MPIS, OPEN_MPIS, write
from sandbox import STACKS, replace

pytestmark = pytest.mark.slow
MPIRUN = "mpirun --bind-to none -n 4 -host n1:2,n2:2"
PROFILE = "--set env.set.FROM_PROFILE=yes"


def finish(cluster, line, stack, start="n1"):
    forget()
    write("go", "exit")
    job = cluster.on(start, line, "alice", stack).succeeds()
    found = reports()
    assert [(each["size"], each["sum"]) for each in found] == [(4, 4)] * 4
    return job, found


def test_bare_the_second_node_hangs_on_the_listener_whatever_is_exported(freezer):
    cluster = Cluster(freezer).start_sshd()
    cluster.listen("n2")
    cluster.on("n1", f"HWLOC_COMPONENTS=-gl {MPIRUN} {program()}", "alice")
    cluster.hangs("n2", "orted")
    assert not list(Path().glob("go.*"))


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_a_users_agent_and_prefix_and_a_tree_of_daemons(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    daemon = {"ompi4": "/usr/bin/orted", "ompi5": f"{STACKS}/ompi5/bin/prted"}[stack]
    agent = write("/mnt/work/agent", f'#!/bin/sh\nFROM_AGENT=yes exec {daemon} "$@"\n')
    flag = {"ompi4": "--mca orte_launch_agent", "ompi5": "--prtemca prte_launch_agent"}[stack]
    _, found = finish(cluster, f"mpilaunch {PROFILE} {MPIRUN} {flag} {agent} {program(stack)}", stack)
    assert [(each["env"]["FROM_AGENT"], each["env"]["FROM_PROFILE"]) for each in found[2:]] == [("yes", "yes")] * 2

    # From the head node, with a radix of one, n1's daemon starts n2's.
    tree = {"ompi4": "--mca routed_radix 1", "ompi5": "--prtemca rml_base_radix 1"}[stack]
    prefix = Path(daemon).parent.parent
    line = f"mpilaunch {PROFILE} {MPIRUN} {tree} --prefix {prefix} {program(stack)}"
    _, found = finish(cluster, line, stack, start=None)
    assert [each["env"]["FROM_PROFILE"] for each in found] == ["yes"] * 4
    cluster.becomes_clean()


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIS)
def test_a_node_without_mpilaunch_and_a_scripts_own_launcher_are_no_worse_than_bare(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    write("hosts", "n1:2\nn2:2\n" if stack == "mpich" else "n1 slots=2\nn2 slots=2\n")
    script = write("run.sh", f"#!/bin/sh\n{MPIRUN} {program(stack)}\n")
    cluster.on("n2", f"mount -t tmpfs tmpfs {STACKS}/product").succeeds()
    for command in (f"mpirun --bind-to none -n 4 -hostfile hosts {program(stack)}", f"./{script}"):
        job, found = finish(cluster, f"mpilaunch --set shm.dir=/var/tmp -q {command}", stack)
        assert job.err == ""
        assert all(each["segments"] for each in found), "a rank has lost shared memory"
        cluster.becomes_clean()


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIS)
def test_each_node_judges_its_own_disks(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    cluster.on("n2", "mount -o remount,size=16m /dev/shm; mount -t tmpfs -o ro tmpfs /var/tmp").succeeds()
    options = "--set tmpdir.mode=private --set tmpdir.candidates=/var/tmp,/tmp"
    job, found = finish(cluster, f"mpilaunch {options} {MPIRUN} {program(stack)}", stack)
    places = [os.path.dirname(each["env"]["TMPDIR"]) for each in found]
    assert places == ["/var/tmp/mpilaunch-2001"] * 2 + ["/tmp/mpilaunch-2001"] * 2
    assert all(each["tmpdir_exists"] for each in found)
    assert job.err.count("[shm-too-small]") == 1, job
    if stack != "mpich":
        assert [each["segments"][0].startswith("/dev/shm/") for each in found] == [True, True, False, False]
    cluster.becomes_clean()


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_hosts_in_the_installs_default_hostfile_count_as_other_nodes(freezer, stack):
    hostfile = {"ompi4": "/etc/openmpi/openmpi-default-hostfile", "ompi5": f"{STACKS}/ompi5/etc/prte-default-hostfile"}
    replace(hostfile[stack], "# the lab\nn2 slots=4\n")
    cluster = Cluster(freezer).start_sshd()
    cluster.listen("n2")
    write("agent", '#!/bin/sh\necho >>/mnt/work/contacts\nexec ssh "$@"\n')
    line = f"mpirun --mca plm_rsh_agent /mnt/work/agent --bind-to none -n 4 {program(stack)}"
    assert "OMPI_MCA_mtl" not in cluster.on("n1", f"mpilaunch --dry-run {line}", "alice", stack).succeeds().out
    job, found = finish(cluster, f"mpilaunch {PROFILE} {line}", stack)
    assert [(each["host"], each["env"]["FROM_PROFILE"]) for each in found] == [("n2", "yes")] * 4
    assert (job.err, Path("contacts").read_text()) == ("", "\n"), "the trial must stay on this node"
