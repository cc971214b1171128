"""Profiles for a cluster's partitions: how they are chosen, and what they may replace."""

import json
import re
from pathlib import Path

import pytest

from batch import completes, submit
from cluster import Cluster
from harness import plan, run, shell, write
from sandbox import STACKS, mount

SITE = "/mnt/upper/mpilaunch"
SHOW = "printenv NCCL_DEBUG OMPI_MCA_btl_tcp_links HWLOC_COMPONENTS ONLY_SITE"


def install(**profiles):
    for name, text in profiles.items():
        write(f"{SITE}/{'' if name == 'site' else 'profiles/'}{name}.yaml", text, 0o644)
    Path("/mnt/scratch").mkdir()
    # An overlay of all /etc would hide the sandbox's own accounts.
    shell("cp /etc/{passwd,group,hosts,shadow,nsswitch.conf} /mnt/upper/").succeeds()
    mount("-t", "overlay", "-o", "lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/scratch", "overlay", "/etc")


def with_partition():
    install(
        site="env: {default: {NCCL_DEBUG: WARN, ONLY_SITE: site}}\nmca: {btl_tcp_links: 1}\n",
        main="match: {partition: main}\nenv: {default: {NCCL_DEBUG: INFO}}\nmca: {btl_tcp_links: 2}\n"
        "hwloc: {exclude: [opencl]}\n",
    )


def chosen(command="true", **variables):
    return plan(command, env=variables)["profile"]


def test_a_profile_is_matched_by_range_account_qos_and_feature():
    install(
        a="match:\n  hostname: gpu[001-128,200]\n",
        b="match: {account: physics, qos: 'long*'}",
        c="match: {feature: a100}",
        d="match: {partition: gpu}",
    )
    for name, expected in (("gpu064.example.org", "a"), ("gpu200", "a"), ("gpu1", "default")):
        run(f"hostname {name}").succeeds()
        assert chosen() == expected
    assert chosen(SLURM_JOB_ACCOUNT="physics") == "default"
    assert chosen(SLURM_JOB_ACCOUNT="physics", SLURM_JOB_QOS="longer") == "b"
    conf = write("slurm.conf", "NodeName=DEFAULT Features=old\nNodeName=gpu[1-4] \\\n Feature=ib,a100\nNodeName=gpu5\n")
    assert chosen(SLURM_CONF=str(conf)) == "c"
    assert chosen(SLURM_CONF=str(conf), SLURMD_NODENAME="gpu5") == "default"
    for command, variables, expected in (
        ("nice srun -N2 --part gpu true", {}, "d"),
        ("srun true", {"SLURM_PARTITION": "gpu"}, "d"),
        ("srun -C 'ib&a100' true", {}, "c"),
        ("srun -C 'ib|a100' -p gpu,cpu true -p gpu", {}, "default"),
        ("srun -p gpu true", {"SLURM_JOB_ID": "1", "SLURM_JOB_PARTITION": "cpu"}, "default"),
        ("true", {"PBS_JOBID": "1", "PBS_QUEUE": "gpu"}, "d"),
        ("true", {"QUEUE": "gpu", "JOB_ID": "1"}, "default"),
    ):
        assert chosen(command, **variables) == expected, command


def test_lists_are_extended_once_and_the_command_is_found_in_them():
    write("/mnt/tools/tool", "#!/bin/sh\necho $PATH $EXTRA\n")
    write("p.yaml", "env: {prepend: {PATH: '/mnt/tools:/bin'}, append: {PATH: /last, EXTRA: /a}}\n")
    path = f"{STACKS}/bin:/usr/bin:/bin"
    expected = f"/mnt/tools:/bin:{STACKS}/bin:/usr/bin:/last /a\n"
    for line in ("mpilaunch tool", "mpilaunch mpilaunch tool", 'eval "$(mpilaunch env)"; tool'):
        job = shell(line, env={"PATH": path, "MPILAUNCH_PROFILE": "./p.yaml"})
        assert job.quietly_succeeds().out == expected, line
    line = "mpilaunch sh -c 'PATH=/venv:$PATH mpilaunch tool'"
    assert shell(line, env={"PATH": path, "MPILAUNCH_PROFILE": "./p.yaml"}).succeeds().out == f"/venv:{expected}"


def test_exported_defaults_give_way_to_a_partitions_profile_and_the_users_values_do_not():
    with_partition()

    def seen(before):
        return shell(f"{before}; SLURM_JOB_PARTITION=main mpilaunch {SHOW}").quietly_succeeds().out.split()

    load = 'eval "$(mpilaunch env)"'
    assert seen(load) == seen(f"{load}; {load}") == ["INFO", "2", "-opencl", "site"]
    assert seen(f"export NCCL_DEBUG=WARN; {load}")[0] == "WARN"
    assert seen(f"{load}; export NCCL_DEBUG=TRACE OMPI_MCA_btl_tcp_links=3")[:2] == ["TRACE", "3"]
    inner = f"env SLURM_JOB_PARTITION=main mpilaunch {SHOW}"
    assert run(f"mpilaunch --set env.default.NCCL_DEBUG=MINE -- {inner}").out.split()[0] == "MINE"


@pytest.mark.parametrize("system", ["modules", "lmod/lmod"])
def test_the_modulefile_marks_its_defaults_and_takes_back_what_it_prepends(system):
    with_partition()
    with open("/etc/mpilaunch/site.yaml", "a") as file:
        file.write("env.prepend: {PATH: /mnt/tools}\n")
    mount("-t", "overlay", "-o", f"lowerdir={STACKS}/modules/usr:/usr", "overlay", "/usr")
    example = Path("/mnt/configs/example-site/modulefiles/mpilaunch").read_text()
    write("/mnt/modules/mpilaunch", example.replace("set root /opt/mpilaunch", "set root /mnt/work"))
    shell(f"mkdir command; ln -s {STACKS}/bin/mpilaunch command/").quietly_succeeds()
    script = f""". /usr/share/{system}/init/bash; module use /mnt/modules; module load mpilaunch; echo $PATH
        SLURM_JOB_PARTITION=main mpilaunch printenv NCCL_DEBUG
        module unload mpilaunch; echo $PATH $MPILAUNCH_DEFAULTS"""
    job = shell(script, user="alice", env={"PATH": "/usr/bin:/bin"}).succeeds()
    assert job.out == "/mnt/tools:/mnt/work/command:/usr/bin:/bin\nINFO\n/usr/bin:/bin\n", job


@pytest.mark.slow
def test_a_job_gets_its_partitions_profile_however_it_was_submitted(freezer):
    with_partition()
    with open("/etc/mpilaunch/profiles/main.yaml", "a") as file:
        file.write("env.append: {EXTRA: /a}\n")
    cluster = Cluster(freezer)
    run("mpilaunch slurm install --dir /mnt/hooks").quietly_succeeds()
    cluster.start_slurm("TaskProlog=/mnt/hooks/task-prolog")
    run(["mpilaunch", "sbatch", "-W", "-o", "out", "--wrap", SHOW], user="alice").succeeds()
    assert Path("out").read_text().split() == ["INFO", "2", "-opencl", "site"]
    assert completes(submit("srun printenv EXTRA", options="-N2")) == "/a\n/a\n"
    write("/mnt/hooks/task-prolog", "#!/bin/sh\n")
    assert run("mpilaunch srun -p main -N2 printenv NCCL_DEBUG", user="alice").succeeds().out == "INFO\nINFO\n"


def test_a_directory_is_checked_with_its_siblings():
    write("staged/profiles/a.yaml", "extends: b\n")
    write("staged/profiles/b.yml", "extends: gpu-node\n")
    write("staged/site.yaml", "limits: {nofile: 2000}\n")
    assert run("mpilaunch profile check staged").quietly_succeeds().out.count(": fine\n") == 3
    write("staged/profiles/c.yaml", "match:\n  hostname: gpu[128-001]\n")
    job = run("mpilaunch profile check staged/profiles")
    assert (job.status, job.out.count("fine"), "c.yaml:2: match.hostname" in job.err) == (2, 2, True), job
    assert "holds no profile" in run("mpilaunch profile check /mnt/home").err


def test_a_profile_in_the_wrong_place_or_without_the_sites_settings_is_pointed_out():
    write(f"{SITE}/stray.yaml", "extends: default\n", 0o644)
    install(site="limits: {nofile: 2000}\n", alone="description: x\n", usual="extends: default\n")
    checked = run("mpilaunch profile check /etc/mpilaunch").quietly_succeeds().out
    notes = dict(re.findall(r"(\w+)\.yaml: fine\n  note: (.*)", checked))
    assert notes.keys() == {"alone", "stray"}, checked
    assert "`extends: default`" in notes["alone"] and "/etc/mpilaunch/profiles" in notes["stray"]
    assert "/etc/mpilaunch/stray.yaml is not looked for" in run("mpilaunch profile list").quietly_succeeds().out


def test_the_hooks_status_tells_once_of_a_faulty_site_file():
    install(site="tmpdri: {mode: auto}\n")
    run("mpilaunch slurm install --dir /mnt/hooks").succeeds()
    found = run("mpilaunch slurm status --dir /mnt/hooks --json").json
    (skipped,) = [each for each in found["findings"] if each["rule"] != "hook-inactive"]
    assert (skipped["rule"], skipped["severity"], len(skipped["evidence"])) == ("profile-skipped", "error", 1)
    assert all(each["working"] for each in found["hooks"])


def test_a_pbs_job_on_one_node_stays_there():
    """The variables are invented, after OpenPBS's source."""
    for hosts, is_wrapped in (("head.example.org\nhead.example.org\n", False), ("head\nn2\n", True)):
        variables = {"PBS_JOBID": "7.head", "PBS_NODEFILE": str(write("nodes", hosts))}
        found = json.dumps(plan("mpirun -n 2 true", env=variables))
        assert bool(re.search("--forwarded", found)) == is_wrapped


@pytest.mark.parametrize("closed", ["/etc/mpilaunch/site.yaml", "/etc/mpilaunch", "/etc/mpilaunch/profiles"])
def test_site_files_that_users_cannot_read_are_told_of_and_cost_no_job_its_files(closed):
    install(site="tmpdir: {mode: auto}\n", usual="extends: default\n")
    run("mpilaunch slurm install --dir /mnt/hooks").succeeds()
    Path(closed).chmod(0o700)
    assert "[profile-skipped]" in run("mpilaunch true", user="alice").succeeds().err
    assert f"the mode of {closed} keeps out" in run("mpilaunch profile check /etc/mpilaunch").out
    assert "for users, cannot read" in run("mpilaunch slurm status --dir /mnt/hooks").out
    exported = run(["/mnt/hooks/task-prolog"], user="alice", env={"SLURM_JOB_ID": "7", "TMPDIR": "/tmp"}).succeeds().out
    assert "HWLOC_COMPONENTS" in exported and "export TMPDIR" not in exported, exported


def test_a_site_file_with_the_other_ending_is_to_be_renamed():
    write(f"{SITE}/site.yml", "limits: {nofile: 2000}\n", 0o644)
    install()
    assert "rename it to /etc/mpilaunch/site.yaml" in run("mpilaunch profile check /etc/mpilaunch").out
