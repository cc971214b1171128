import pytest

from harness import (
    MPIS,
    ONE,
    TWO,
    Job,
    hanging_on_6006,
    job_environment,
    leftovers,
    run,
    shell,
    silent_listener,
    until,
    worlds,
    write,
)


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize(("launcher", "world"), [("", ONE), ("mpirun -n 2", TWO)], ids=["singleton", "mpirun"])
def test_jobs_finish_beside_a_listener_on_6006(stack, launcher, world):
    with silent_listener():
        if stack == "ompi4":
            bare = Job(f"{launcher} python $JOBS/hello.py", stack)
            until(hanging_on_6006)
            assert bare.out == ""
            bare.kill_tree()
        job = run(f"mpilaunch --profile gpu-node {launcher} python $JOBS/hello.py", stack)
    assert worlds(job.quietly_succeeds()) == world
    assert leftovers() == []


def test_the_users_topology_still_applies():
    run("lstopo-no-graphics -i 'package:3 core:5 pu:1' big.xml").succeeds()
    count = "hwloc-calc --number-of core all"
    assert run(count, env={"HWLOC_XMLFILE": "big.xml", "HWLOC_COMPONENTS": "-gl"}).out != "15\n"
    for variables in ({"HWLOC_XMLFILE": "big.xml"}, {"HWLOC_SYNTHETIC": "numa:1 core:15 pu:1"}):
        assert run(f"mpilaunch {count}", env=variables).quietly_succeeds().out == "15\n"
    write("job.sh", f"#!/bin/sh\nHWLOC_XMLFILE=big.xml {count}\nlstopo-no-graphics --whole-io >/dev/null")
    with silent_listener():
        assert shell("mpilaunch ./job.sh").quietly_succeeds().out == "15\n"


def test_the_users_components_still_apply():
    assert job_environment(env={"HWLOC_COMPONENTS": "-x86,linux"})["HWLOC_COMPONENTS"] == "-x86,linux,-gl"
    with silent_listener():
        variables = {"HWLOC_COMPONENTS": "-x86", "HWLOC_COMPONENTS_VERBOSE": "1"}
        used = run("mpilaunch lstopo-no-graphics", env=variables).succeeds().err
    final = next(line for line in used.splitlines() if "Final list" in line)
    assert "linux" in final and "x86" not in final and "gl(" not in final


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["ompi4", "mpich"])
def test_mpirun_sees_the_users_xml(stack):
    run("lstopo-no-graphics -i 'package:1 core:5 pu:1' five.xml").succeeds()
    line = "mpirun --bind-to none -n 5 echo rank"
    variables = {"HWLOC_XMLFILE": "five.xml"}
    assert run(f"mpilaunch {line}", stack, env=variables).succeeds().out == "rank\n" * 5
