"""`mpilaunch env`, in real shells."""

import json
import os

import pytest

from harness import ONE, leftovers, run, shell, silent_listener, worlds, write

VALUES = {
    "A": "a 'b' \"c\" $(touch pwned) `touch pwned` $HOME !! !x \\ \\' ; * {a,b} # é",
    "B": "one\ntouch pwned\n\n  'two\\\n!",
    "C": "  spaced \t out  ",
    "D": "",
}
SCRIPTS = {
    "dash": 'eval "$(mpilaunch env)"',
    "bash": 'eval "$(mpilaunch env --format sh)"',
    "tcsh": 'eval "`mpilaunch env --format csh`"',
    "bsd-csh": "mpilaunch env --format csh >saved\nsource saved",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_values_stay_text(name):
    write("p.yaml", json.dumps({"env": {"set": VALUES | {"X;touch${IFS}pwned": "1"}, "unset": ["GONE"]}}))
    write("script", SCRIPTS[name] + "\n/usr/bin/env -0\n")
    job = run(f"{name} script", env={"MPILAUNCH_PROFILE": "p.yaml", "GONE": "1", "LANG": "C.UTF-8"}).succeeds()
    found = dict(entry.split("=", 1) for entry in job.out.split("\0") if entry)
    assert {name: found.get(name) for name in (*VALUES, "GONE")} == VALUES | {"GONE": None}, job
    assert "is left out" in job.err and job.err.count("\n") == 1
    assert not os.path.exists("pwned")


def test_only_what_holds_on_any_node_is_printed():
    write("p.yaml", "extends: gpu-node\ntmpdir: {mode: private}\nenv: {default: {A: 1, B: 1}}\nmca: {btl_vader_x: 1}")
    job = run("mpilaunch env -p p.yaml --format json", env={"A": "mine", "HWLOC_COMPONENTS": "-gl"}).quietly_succeeds()
    expected = {"B": "1", "HWLOC_COMPONENTS": "-gl", "OMPI_MCA_btl_vader_x": "1", "OMPI_MCA_btl_sm_x": "1"}
    assert job.json["variables"] == expected
    assert leftovers() == []


@pytest.mark.slow
def test_it_cures_the_hang_on_port_6006():
    with silent_listener():
        assert worlds(shell('eval "$(mpilaunch env)"; python $JOBS/hello.py').succeeds()) == ONE
