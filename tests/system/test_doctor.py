"""`doctor`, and the topology that it reads. The large machines are synthetic."""

import re

import pytest

from cluster import Cluster
from harness import MPIS, run, shell, silent_listener, write
from sandbox import STACKS, tmpfs

NO_MPI = {"PATH": f"{STACKS}/bin"}


def doctor(words="", **arguments):
    return run(f"mpilaunch doctor --json {words}", **arguments).json


def faults(report):
    return [(each["rule"], each["severity"]) for each in report["findings"] if each["severity"] != "info"]


def counted_by_lstopo(**variables):
    listing = run("lstopo-no-graphics --of console", env=variables).succeeds().out
    return [len(re.findall(rf"\b{kind} L#", listing)) for kind in ("Package", "NUMANode", "Core", "PU")]


def counts(topology):
    return [topology[name] for name in ("packages", "numa_nodes", "cores", "threads")]


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_a_healthy_machine_fits_a_screen_and_raises_no_alarm(stack):
    job = run("mpilaunch doctor", stack, "alice").quietly_succeeds()
    assert len(job.out.splitlines()) <= 24
    assert len(re.findall(r"passed in \d", job.out)) == 2
    assert not re.search("warning|error|\x1b", job.out)
    assert stack != "ompi5" or f"{STACKS}/ompi5/lib/openmpi/libhwloc" in job.out


@pytest.mark.slow
def test_a_mismatch_is_an_error_and_the_command_is_never_run():
    job = run(
        ["mpilaunch", "doctor", "--", "mpirun.mpich", "-n", "2", "python", "-c", "import mpi4py.MPI; open('ran')"]
    )
    assert (job.status, "[launcher-mismatch]" in job.out, "ran" in job.err) == (1, True, False)
    report = doctor(env={"PATH": f"{STACKS}/bin:/usr/bin"})  # no mpi4py
    assert [each["result"] for each in report["probes"]] == ["passed", "passed"]


def test_the_topology_agrees_with_lstopo_with_and_without_hwloc():
    assert counts(doctor(env=NO_MPI)["topology"]) == counted_by_lstopo()
    large = {"HWLOC_SYNTHETIC": "pack:2 numa:4 core:16 pu:2"}
    assert counts(doctor(env=NO_MPI | large)["topology"]) == counted_by_lstopo(**large) == [2, 8, 128, 256]
    expected = counted_by_lstopo()
    shell("mount --bind /dev/null $(realpath /usr/lib/*/libhwloc.so.15)").succeeds()
    fallback = doctor(env=NO_MPI)["topology"]
    assert (fallback["source"], counts(fallback)) == ("sysfs", expected)


def test_gpus_and_nics_have_their_locality():
    xml = run("lstopo-no-graphics -i 'pack:2 [numa] core:32 pu:2' --of xml").succeeds().out
    heads = re.findall(r'<object type="Package".*>', xml)
    for package, head in enumerate(heads):
        cards = [(f"cuda{4 * package + n}", 5) for n in range(4)] + [(f"mlx5_{package}", 3)]
        added = "".join(
            f'<object type="PCIDev" pci_busid="0000:{package}{n}:00.0" pci_type="0302 [10de:20b0] [10de:134f] a1">'
            f'<object type="OSDev" name="{name}" osdev_type="{kind}"/></object>'
            for n, (name, kind) in enumerate(cards)
        )
        xml = xml.replace(head, head + added)
    write("dgx.xml", xml)
    assert run("hwloc-calc -i dgx.xml os=cuda5 -I numa").out == "1\n"
    devices = doctor(env=NO_MPI | {"HWLOC_XMLFILE": "dgx.xml"})["topology"]["devices"]
    assert len(devices) == 10
    assert {"kind": "gpu", "name": "cuda5", "cpus": "64-127", "numa": "1"} in devices
    assert {"kind": "nic", "name": "mlx5_0", "cpus": "0-63", "numa": "0"} in devices


def test_the_component_that_hangs_is_named():
    write("p.yaml", "hwloc: {exclude: []}\nverify: {timeout: 4s}\n")
    with silent_listener():
        assert faults(doctor(env=NO_MPI)) == []
        report = doctor("-p p.yaml", env=NO_MPI)
    assert (report["topology"]["culprit"], faults(report)) == ("gl", [("hwloc-gl", "error")])


@pytest.mark.slow
@pytest.mark.parametrize("has_setting", [False, True])
def test_slurmds_missing_setting_is_noticed(freezer, has_setting):
    cluster = Cluster(freezer).start_slurm(slurmd_environment={"HWLOC_COMPONENTS": "-gl"} if has_setting else {})
    report = cluster.on("n1", f"PATH={STACKS}/bin mpilaunch doctor --json").succeeds().json
    assert faults(report) == [("hwloc-gl", "warning")] * (not has_setting)
    if not has_setting:
        cluster.listen("n1")
        shell("srun -w n1 --mpi=pmix true")
        cluster.hangs("n1", "slurmstepd")


def test_colour_and_progress_only_on_a_terminal():
    tmpfs("/dev/shm", "size=1m")
    line = f"script -qec 'PATH={STACKS}/bin mpilaunch doctor' /dev/null"
    coloured, plain = (shell(line, env={"TERM": "xterm", "NO_COLOR": wish}).succeeds().out for wish in (None, "1"))
    assert "\x1b[33mwarning" in coloured
    assert "reading the topology ..." in plain
    assert "\x1b" not in plain
