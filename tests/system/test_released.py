"""What each release stored or offered still works.

The code is reached only through the command and the package's public names, so that these tests hold however it is
arranged inside.
"""

import fcntl
import json
import os
import re
from pathlib import Path

import pytest

import releases
from harness import Job, alive, clean, files, run, shell, write
from releases import STORED, call_hook
from sandbox import STACKS, USERS

pytestmark = pytest.mark.parametrize("release", STORED)
STATE = Path("/tmp/mpilaunch-2001")


def offered(release):
    return json.loads(STORED[release]["interface.json"])


def plant(release, name, pid=None):
    """Put a stored record in place, with its directories, as if its job had run here. Return its path and TMPDIR."""
    events = [json.loads(line) for line in STORED[release][name].splitlines()]
    launch = events[0]
    launch["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    launch["pid_namespace"] = os.readlink("/proc/self/ns/pid")
    for event in events if pid else ():
        event["pid"], event["start"] = pid, int(Path(f"/proc/{pid}/stat").read_text().split()[21])
    tmpdir = Path(launch["tmpdir"])
    record = write(tmpdir.with_suffix(Path(name).suffix), "".join(json.dumps(event) + "\n" for event in events), 0o600)
    for directory in launch["directories"]:
        os.mkdir(directory, 0o700)
    STATE.chmod(0o700)
    run(f"chown -R alice: {STATE}").succeeds()
    return record, tmpdir


def test_a_live_job_is_shown_and_spared(release):
    job = Job("sleep 600", user="alice")
    record, _ = plant(release, "running.job", job.pid)
    before = files()
    with record.open() as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        (shown,) = run("mpilaunch ps --json", user="alice").quietly_succeeds().json["jobs"]
        assert (shown["id"], shown["wrapped"], shown["state"]) == (record.stem, True, "live")
        assert {item["verdict"] for item in clean(user="alice")} == {"kept"}
        run("mpilaunch true", user="alice").quietly_succeeds()
    assert files() == before and alive(job.pid)


@pytest.mark.parametrize("command", ["clean", "true"], ids=["clean", "next-launch"])
def test_a_dead_job_is_finished(release, command):
    plant(release, "running.job")
    assert len(files()) == 3
    # Without --older-than, only the record can prove that such young files are a dead job's.
    run(f"mpilaunch {command}", user="alice").quietly_succeeds()
    assert files() == []


def test_a_failed_jobs_tmpdir_is_kept_until_it_is_asked_for(release):
    _, tmpdir = plant(release, "failed.kept")
    shell(f"touch {tmpdir}/saved", user="alice").succeeds()
    clean("", user="alice")
    assert (tmpdir / "saved").exists()
    clean("--older-than 0", user="alice")
    assert files() == []


def test_a_profile_with_every_key_means_the_same(release):
    assert releases.settings_of(STORED[release]["profile.yaml"]) == offered(release)["settings"]
    run("mpilaunch profile check every-key.yaml").quietly_succeeds()
    assert run("mpilaunch -p ./every-key.yaml printenv FROM_PROFILE NCCL_DEBUG").quietly_succeeds().out == "0700\noff\n"


def task_prolog():
    return dict(re.findall(r"^export (\w+)=(.*)", call_hook("task-prolog", "alice"), re.M))


def test_installed_hooks_carry_a_job_through_the_upgrade(release):
    releases.furnish_site()
    releases.install_hooks(release, "site")
    _, tmpdir = plant(release, "batch.job")
    shell(f"echo data >{tmpdir}/staged", user="alice").succeeds()

    later = task_prolog()
    assert (later["TMPDIR"], later["FROM_PROFILE"]) == (str(tmpdir), "yes")
    clean(user="alice")
    assert (tmpdir / "staged").read_text() == "data\n"
    assert call_hook("epilog") == ""
    assert files() == []
    # A hook exits 0 whatever happens, so only its log tells.
    log = Path("/mnt/log").read_text()
    assert f"removed {tmpdir}" in log and "failed" not in log, log


def test_installed_hooks_keep_their_chain_and_can_be_replaced(release):
    releases.furnish_site()
    releases.install_hooks(release, "log-only")
    assert task_prolog() == {"FROM_SITE": "yes"}
    segment = write("/dev/shm/nccl-abcdef", "dead")
    os.chown(segment, USERS["alice"], USERS["alice"])
    call_hook("epilog")
    assert segment.exists() and f"would remove {segment}" in Path("/mnt/log").read_text()

    install = "mpilaunch slurm install --dir /mnt/hooks"
    forgetful = run(install)
    assert forgetful.status == 2 and releases.CHAIN in forgetful.err, forgetful
    run(f"{install} {releases.CHAIN}").quietly_succeeds()
    assert {"FROM_SITE", "TMPDIR"} <= task_prolog().keys()


def test_every_command_and_option_exists(release):
    for command, options in offered(release)["options"].items():
        for spelling in ("--help", "-h"):
            usage = run(["mpilaunch", command, spelling]).quietly_succeeds().out
            assert usage.startswith("usage: mpilaunch") and command in usage

        names = [option for option in options if option[0] != "--help"]
        if command == "slurm":
            accepts([command, "status"], [option for option in names if option[0] == "--json"])
            accepts([command, "install"], [option for option in names if option[0] != "--json"])
        else:
            accepts([command], names)


def accepts(command, options):
    """Nothing is run: a made-up option comes last, and has to be the only thing that the parser minds."""
    control = run(["mpilaunch", *command, "--made-up"])
    assert control.status != 0 and "--made-up" in control.err, control
    words = [word for option in options for word in uses(*option)]
    assert run(["mpilaunch", *command, *words, "--made-up"]).err == control.err, words


def uses(name, short, value):
    """The option in each of its spellings, with a value if it takes one."""
    return [word for spelling in (name, short) if spelling for word in ([spelling, "1"] if value else [spelling])]


def test_every_rule_exists(release):
    # --skip accepts only known ids, so one command checks them all.
    assert run("mpilaunch --skip made-up true").status == 125
    run(["mpilaunch", "--skip", ",".join(offered(release)["rules"]), "true"]).quietly_succeeds()


def test_every_built_in_profile_key_and_choice_exists(release):
    before = set(offered(release)["profiles"])
    assert {"gpu-node", "tmpdir.mode", "tmpdir.mode=private"} <= before <= releases.keys_and_choices()


def test_every_python_name_exists(release):
    code = f"""if True:
        import mpilaunch
        for name in {offered(release)["names"]}:
            getattr(mpilaunch, name)
        info = mpilaunch.rank_info()
        assert [getattr(info, name) for name in {offered(release)["rank_info"]}] == list(info) == [0, 1, 0, 1]
        try:
            mpilaunch.sanitize(profile="made-up")
        except mpilaunch.Error:
            print(mpilaunch.sanitize()["TMPDIR"])
    """
    assert run([f"{STACKS}/product/bin/python", "-c", code]).quietly_succeeds().out == "/tmp\n"


@pytest.mark.slow
def test_every_json_field_exists_with_its_type(release):
    before = set(offered(release)["fields"])
    lists = """report.changes report.cleanup report.findings dry-run.directories dry-run.limits dry-run.findings
        doctor.probes doctor.leftovers doctor.findings doctor.topology.devices
        clean.items ps.jobs explain-log.findings"""
    assert {f".{name}[]" for name in lists.split()} - before == set(), "an empty list hides its entries' fields"
    assert before - releases.fields(releases.documents()) == set()
