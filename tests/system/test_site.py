"""What an administrator ships: profiles that match, site.yaml and a modulefile."""

import os
import shutil
from pathlib import Path

import pytest

import machines
from harness import job_environment, plan, run, shell, write
from sandbox import STACKS, mount

EXAMPLE = Path("/mnt/configs/example-site")
MINE = "/mnt/home/root/.config/mpilaunch/profiles"


def install_example():
    shutil.copytree(EXAMPLE, "/mnt/upper/mpilaunch")
    os.mkdir("/mnt/scratch")
    mount("-t", "overlay", "-o", "lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/scratch", "overlay", "/etc")


def chosen(**variables):
    return plan("true", env=variables)["profile"]


def test_the_first_profile_that_matches_is_chosen():
    install_example()
    machines.bare_metal()
    run("hostname gpu07.example.org").succeeds()
    assert chosen() == "default", "every condition must hold"
    machines.add("nvidia")
    assert chosen() == "gpu-node"
    assert chosen(SLURM_JOB_PARTITION="debug") == "debug"
    assert chosen(SLURM_JOB_PARTITION="debug", MPILAUNCH_PROFILE="ci") == "ci"
    write(f"{MINE}/child.yml", "extends: gpu-node\n# inherits no match")
    write(f"{MINE}/boxed.yml", "match: {container: yes, hostname: gpu07}")
    assert chosen(APPTAINER_CONTAINER="a.sif") == "boxed"
    os.unlink(f"{MINE}/boxed.yml")
    assert chosen() == "gpu-node"

    write(f"{MINE}/broken.yaml", "match: {hostnam: x}")
    job = run("mpilaunch true").succeeds()
    assert "'gpu-node' is used [profile-skipped]" in job.err and "broken.yaml:1: unknown key" in job.err
    assert run("mpilaunch --strict true").status == 125
    os.mkfifo(f"{MINE}/pipe.yaml")
    listing = run("mpilaunch profile list").quietly_succeeds().out
    assert "* gpu-node: The site's A100 nodes\n    /etc/mpilaunch/profiles/gpu-node.yaml\n    shadows " in listing
    assert "broken: FAULTY" in listing


def test_site_yaml_is_above_the_built_ins_and_below_the_rest():
    install_example()
    write("/etc/mpilaunch/site.yaml", "limits: {nofile: 2000}\nenv: {set: {WHO: site, SITE: y}}")
    write(f"{MINE}/mine.yaml", "extends: cpu-node\nenv: {set: {WHO: me}}")
    assert [job_environment(f"-p {name}")["WHO"] for name in ("default", "ci", "gpu-node", "mine")] == ["site"] * 3 + [
        "me"
    ]
    settings = run("mpilaunch profile show mine --json").json["settings"]
    assert settings["limits.nofile"] == {"value": 2000, "origin": "/etc/mpilaunch/site.yaml:1"}
    assert f"# {MINE}/mine.yaml:2" in run("mpilaunch profile show mine").out
    run(["mpilaunch", "profile", "check", *map(str, EXAMPLE.rglob("*.yaml"))]).quietly_succeeds()
    write("/etc/mpilaunch/site.yaml", "extends: ci")
    for line, status in (("true", 0), ("-p ci true", 0), ("clean", 0), ("profile check /etc/mpilaunch/site.yaml", 2)):
        job = run(f"mpilaunch {line}")
        assert (job.status, "site.yaml:1: site.yaml applies to every built-in" in job.err) == (status, True)


def test_candidates_may_use_a_tilde_and_variables():
    write("p.yaml", "tmpdir: {candidates: [$UNSET/a, '${SCRATCH}/tmp', ~/tmp]}")
    for path in ("/mnt/home/root/tmp", "/mnt/work/tmp"):
        os.mkdir(path)
    assert job_environment("-p p.yaml")["TMPDIR"] == "/mnt/home/root/tmp"
    assert job_environment("-p p.yaml", env={"SCRATCH": "/mnt/work"})["TMPDIR"] == "/mnt/work/tmp"


@pytest.mark.parametrize("system", ["modules", "lmod/lmod"])
def test_the_modulefile_loads_and_unloads(system):
    install_example()
    mount("-t", "overlay", "-o", f"lowerdir={STACKS}/modules/usr:/usr", "overlay", "/usr")
    modulefile = Path("/etc/mpilaunch/modulefiles/mpilaunch")
    modulefile.write_text(modulefile.read_text().replace("set root /opt/mpilaunch", "set root /mnt/work"))
    shell(f"mkdir command; ln -s {STACKS}/bin/mpilaunch command/").quietly_succeeds()
    show = 'echo "[$(command -v mpilaunch) $HWLOC_COMPONENTS $NCCL_DEBUG]"'
    script = f""". /usr/share/{system}/init/bash; module use {modulefile.parent}
        module load mpilaunch; {show}; mpilaunch echo runs; module unload mpilaunch; hash -r; {show}"""
    job = shell(script, user="alice", env={"PATH": "/usr/bin:/bin"}).succeeds()
    assert job.out == "[/mnt/work/command/mpilaunch -gl WARN]\nruns\n[  ]\n", job
