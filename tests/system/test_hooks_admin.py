"""Looking after the hooks: what they keep, a missed epilog, the audit trail, chaining, status and removal."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from batch import completes, ended, prints, submit
from cluster import SLURM, Cluster
from harness import Job, files, kill, named, run, shell, until, write
from sandbox import STACKS, USERS, mount

LINES = ("Prolog=/mnt/hooks/prolog", "TaskProlog=/mnt/hooks/task-prolog", "Epilog=/mnt/hooks/epilog")
INSTALL = "mpilaunch slurm install --dir /mnt/hooks --log /mnt/log"
SAVE = "sh -c 'echo data >$TMPDIR/saved; exit {}'"
SEGMENT = "head -c 64 /dev/zero >/dev/shm/nccl-aB3dE9"


def hook(name, user="root", number=7, **more):
    variables = {"SLURM_JOB_ID": str(number), "SLURM_JOB_UID": "2001", "PATH": None, **more}
    return run([f"/mnt/hooks/{name}"], user=user, env=variables).quietly_succeeds().out


def task_environment(number=7, **more):
    exported = re.findall(r"^export (\w+)=(.*)", hook("task-prolog", "alice", number, **more), re.M)
    return {"SLURM_JOB_ID": str(number), **more, **dict(exported)}


def log(path="/mnt/log"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(
    ("setting", "line", "exit_code", "is_kept"),
    [
        ("", f"mpilaunch {SAVE.format(1)}", "256", False),
        ("", f"mpilaunch --keep-tmp {SAVE.format(0)}", "0", True),
        ("", f"mpilaunch --exec --keep-tmp {SAVE.format(0)}", "0", True),
        ("", f"mpilaunch --set tmpdir.keep=on-failure {SAVE.format(1)}", "0", True),
        ("", f"mpilaunch --set tmpdir.keep=on-failure {SAVE.format(0)}", "0", False),
        ("keep: always", SAVE.format(0), "0", True),
        ("keep: on-failure", SAVE.format(1), "256", True),
        ("keep: on-failure", SAVE.format(0), "0", False),
    ],
)
def test_the_epilog_keeps_what_was_asked_for(setting, line, exit_code, is_kept):
    profile = write("/mnt/site/p.yaml", f"tmpdir: {{{setting}}}\n", 0o644)
    run(f"{INSTALL} -p {profile}").quietly_succeeds()
    variables = task_environment()
    shell(line, user="alice", env=variables).wait()
    until(lambda: not named("mpl-watcher"))
    hook("epilog", SLURM_JOB_EXIT_CODE=exit_code)
    run("mpilaunch clean --all-users").quietly_succeeds()
    assert Path(variables["TMPDIR"], "saved").exists() == is_kept
    assert [each["event"] for each in log()] == ["kept" if is_kept else "removed"]


def test_what_was_kept_outlasts_a_later_job_of_the_same_number():
    run(INSTALL).quietly_succeeds()
    variables = task_environment()
    shell(f"mpilaunch --keep-tmp {SAVE.format(0)}", user="alice", env=variables).succeeds()
    until(lambda: not named("mpl-watcher"))
    hook("epilog")
    assert task_environment()["TMPDIR"] == variables["TMPDIR"]
    hook("epilog")
    assert Path(variables["TMPDIR"], "saved").exists()


def test_systemd_tmpfiles_spares_a_long_jobs_tmpdir_and_ages_its_files():
    run(INSTALL).quietly_succeeds()
    tmpdir = task_environment()["TMPDIR"]
    ours = files()
    write(f"{tmpdir}/old", "")
    usual = write("/mnt/site/tmp.conf", "q /tmp 1777 root root 0\n")
    run(f"systemd-tmpfiles --clean {usual} {STACKS}/product/share/mpilaunch/tmpfiles/mpilaunch.conf").succeeds()
    assert files() == ours
    run(f"systemd-tmpfiles --clean {usual}").succeeds()
    assert files() == []


def test_a_script_loses_the_tmpdir_of_the_job_that_submitted_it_whatever_mpilaunch_does():
    run(INSTALL).quietly_succeeds()
    inherited = {name: value for name, value in task_environment().items() if name != "SLURM_JOB_ID"}
    assert task_environment(8, **inherited)["TMPDIR"] not in ("/tmp", inherited["TMPDIR"])
    assert task_environment(9, MPILAUNCH_DISABLE="1", **inherited)["TMPDIR"] == "/tmp"
    mount("-t", "tmpfs", "tmpfs", STACKS / "product")
    assert task_environment(9, **inherited)["TMPDIR"] == "/tmp"
    assert task_environment(7, SLURM_STEP_ID="0", **inherited)["TMPDIR"] == inherited["TMPDIR"]
    # On many systems sh is bash, which takes options from the job.
    run("bash --posix /mnt/hooks/task-prolog", env={**inherited, "SHELLOPTS": "errexit:nounset"}).quietly_succeeds()


def test_a_script_checks_the_other_nodes_even_if_the_prolog_did_not_expect_one():
    """A job that was not submitted with sbatch may name none of its streams."""
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_CONF": str(write("/mnt/slurm.conf", "PrologFlags=NoHold\n", 0o644))}
    run(INSTALL).quietly_succeeds()
    hook("prolog", SLURM_JOB_RESTART_COUNT="0", **job)
    assert task_environment(SLURM_STEP_ID="0", **job)["TMPDIR"].startswith("/tmp/mpilaunch-2001/")
    os.unlink(*Path("/run/mpilaunch").iterdir())
    assert task_environment(**job)["TMPDIR"] == task_environment(SLURM_STEP_ID="0", **job)["TMPDIR"] == "/tmp"


def warnings(variables):
    report = run("mpilaunch slurm status --dir /mnt/hooks --json", env=variables).succeeds().json
    return [each["message"] for each in report["findings"] if each["severity"] != "info"]


def test_the_hooks_keep_within_the_sites_time_limits():
    run(INSTALL).quietly_succeeds()
    settings = "\n".join([*LINES, "PrologEpilogTimeout=60", "PrologTimeout=10"])
    conf = {"SLURM_CONF": str(write("/mnt/slurm.conf", settings))}
    (warning,) = warnings(conf)
    assert "the epilog outlasts" in warning
    run(INSTALL, env=conf).quietly_succeeds()
    limits = {path.name: re.search(r"KILL (\d+)", path.read_text())[1] for path in Path("/mnt/hooks").iterdir()}
    assert limits == {"prolog": "5", "task-prolog": "12", "epilog": "30"}


def test_a_site_with_pyxis_is_not_told_to_configure_the_task_prolog():
    write("/mnt/site/plugstack.conf", "include plugstack.conf.d/*.conf\n")
    write("/mnt/site/plugstack.conf.d/containers.conf", "required /usr/local/lib/slurm/spank_pyxis.so\n")
    conf = {"SLURM_CONF": str(write("/mnt/site/slurm.conf", "TaskProlog=/mnt/site/own\n"))}
    printed = run(INSTALL, env=conf).quietly_succeeds().out
    assert "TaskProlog=" not in printed and "pyxis" in printed
    write(conf["SLURM_CONF"], printed)
    assert warnings(conf) == []
    write(conf["SLURM_CONF"], "\n".join(LINES))
    assert warnings(conf) == ["the task-prolog may make jobs fail"]


def test_the_nodes_own_slurmd_says_which_configuration_counts():
    """Slurm's programs are stand-ins, in a place of their own."""
    run(INSTALL).quietly_succeeds()
    tmpdir = task_environment()["TMPDIR"]
    own, other = write("/mnt/site/own.conf", "\n".join(LINES)), write("/mnt/site/other.conf", "")
    answer = f"[ $SLURM_CONF = {own} ] && echo JobId=7 JobState=RUNNING || echo Invalid job id specified"
    write("/mnt/site/bin/scontrol", f"#!/bin/sh\n{answer}\n")
    os.mkdir("/mnt/site/sbin")
    Job([shutil.copy("/bin/tail", "/mnt/site/sbin/slurmd"), "-f", str(own)]).says("Epilog")
    run("mpilaunch clean --all-users --older-than 0", env={"SLURM_CONF": str(other)}).succeeds()
    assert os.path.isdir(tmpdir)
    uninstall = "mpilaunch slurm uninstall --dir /mnt/hooks"
    assert f"{own} still has" in run(uninstall).err
    own.write_text("")
    assert "cannot be asked" in run(uninstall).err
    kill(named("slurmd"))
    # From 24.05, a job's own slurmstepd may run its epilog.
    Job(["slurmstepd: [7.extern]", "600"], executable=shutil.copy("/bin/sleep", "/mnt/site/sbin/slurmstepd"))
    own.write_text("PrologFlags=RunInJob")
    assert "job 7 may still run" in run(uninstall, env={"SLURM_CONF": str(own)}).err
    run(uninstall, env={"SLURM_CONF": str(other)}).quietly_succeeds()


def test_an_explicit_auto_switches_the_private_tmpdir_off():
    profile = write("/mnt/site/p.yaml", "tmpdir: {mode: auto}\n", 0o644)
    run(f"{INSTALL} -p {profile}").quietly_succeeds()
    variables = task_environment(TMPDIR="/tmp")
    assert (variables["TMPDIR"], variables["HWLOC_COMPONENTS"]) == ("/tmp", "-gl")


def test_a_step_gets_no_private_tmpdir_where_its_script_got_none():
    """As when the script's own task prolog was too slow, or the hooks were switched on while it ran."""
    run(INSTALL).quietly_succeeds()
    assert task_environment(TMPDIR="/tmp", ENVIRONMENT="BATCH", SLURM_STEP_ID="0")["TMPDIR"] == "/tmp"
    assert task_environment(8, TMPDIR="/tmp", SLURM_STEP_ID="0")["TMPDIR"].startswith("/tmp/mpilaunch-2001/")


def test_the_parts_of_a_heterogeneous_job_share_a_directory_until_the_last_has_ended():
    conf = str(write("/mnt/slurm.conf", "PrologFlags=Contain\n", 0o644))
    run(INSTALL).quietly_succeeds()
    for number in (7, 8):
        hook("prolog", number=number, SLURM_HET_JOB_ID="7", SLURM_CONF=conf)
    (tmpdir,) = (path for path in files() if path.endswith(".tmp"))
    assert os.stat(tmpdir).st_uid == USERS["alice"]
    hook("epilog", number=8, SLURM_HET_JOB_ID="7")
    assert os.path.isdir(tmpdir)
    hook("epilog", number=7, SLURM_HET_JOB_ID="7")
    assert files() == os.listdir("/run/mpilaunch") == []


def test_the_prolog_follows_no_link_of_a_users():
    conf = str(write("/mnt/slurm.conf", "PrologFlags=Alloc\n", 0o644))
    run(INSTALL).quietly_succeeds()
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_CONF": conf, "SLURM_JOB_RESTART_COUNT": "0"}
    hook("prolog", **job)
    (tmpdir,) = (path for path in files() if path.endswith(".tmp"))
    secret = write("/mnt/system/handed-out", "root's", 0o600)
    stem = tmpdir.removesuffix(".tmp")
    plant = f"rm -r {stem}.*; ln -s /mnt/system {stem}.session; ln -s /mnt/system {stem}.tmp; ln -s {secret} {stem}.job"
    shell(
        f"{plant}; cd /tmp/mpilaunch-2001; mkdir -p cache; ln -s {secret} cache/task-prolog-7", user="alice"
    ).succeeds()
    hook("prolog", **job)
    hook("epilog", **job)
    assert os.listdir("/mnt/system") == ["handed-out"] and secret.read_text() == "root's"
    assert "root's" not in Path("/mnt/log").read_text()


@pytest.mark.slow
def test_clean_finishes_a_job_whose_epilog_was_missed_once_slurm_says_that_it_has_ended(freezer):
    cluster = Cluster(freezer)
    run(INSTALL).quietly_succeeds()
    cluster.start_slurm(*LINES[:2], "PrologFlags=Alloc")
    missed = submit("echo data >$TMPDIR/data", options="-w n2")
    completes(missed)
    # This one has no process on n2.
    running = submit("echo ready; until [ -e go ]; do sleep 0.1; done", options="-N2")
    prints(running, "ready")

    def after_clean():
        cluster.on("n2", "mpilaunch clean --all-users --older-than 0 -q --log /mnt/audit").quietly_succeeds()
        return [path for path in cluster.files("n2") if path.endswith(".tmp")]

    (controller,) = (each for each in named("slurmctld") if each.parent().name() != "slurmctld")
    controller.send_signal(signal.SIGSTOP)
    assert len(after_clean()) == 2, "a controller that does not answer proves nothing"
    controller.send_signal(signal.SIGCONT)
    assert len(after_clean()) == 1
    (entry,) = log("/mnt/audit")
    assert (entry["job"], entry["proof"]) == (missed, f"Slurm says that job {missed} is COMPLETED")
    write("go", "")
    ended(running)
    assert after_clean() == cluster.files("n2") == []


def test_every_kill_and_removal_is_a_line_of_json():
    run(INSTALL).quietly_succeeds()
    tmpdir = task_environment()["TMPDIR"]
    name = b'/dev/shm/vader_segment.a"\n{\xff\x1b.2001.5c2a0001.0'.replace(b"\n", b"\\")
    Path(os.fsdecode(name)).write_bytes(bytes(5000))
    os.chown(name, USERS["alice"], USERS["alice"])
    hook("epilog")
    segment, directory = sorted(log(), key=lambda each: each["what"])
    expected = {"host": "head", "by": "epilog", "event": "removed", "user": "alice", "uid": 2001, "job": "7"}
    assert expected.items() <= directory.items() and expected.items() <= segment.items()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", directory["time"]) and directory["what"] == tmpdir
    assert (segment["bytes"], segment["proof"]) == (8192, "nobody has it open")
    assert segment["what"] == '/dev/shm/vader_segment.a"\\{\\xff\x1b.2001.5c2a0001.0'

    job = shell("exec mpilaunch --set cleanup.processes=all sh -c 'sleep 600 & echo ready; wait'", user="bob").says(
        "ready"
    )
    until(lambda: named("sleep"))
    doomed = [*named("mpl-watcher", "mpl-witness", "sh"), psutil.Process(job.pid)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in doomed:
            each.send_signal(number)
    job.wait()
    (orphan,) = named("sleep")
    assert run("mpilaunch clean --all-users -q --log /mnt/log").quietly_succeeds().out == ""
    (killed,) = (each for each in log() if each["event"] == "killed")
    assert (killed["by"], killed["user"], killed["what"], killed["pid"]) == ("clean", "bob", "sleep", orphan.pid)
    assert re.fullmatch("[0-9a-f]{12}", killed["job"]) and killed["proof"]


@pytest.mark.parametrize("plant", ["ln -s /mnt/secret /tmp/log", "mkfifo /tmp/log", "touch /tmp/log"])
def test_root_does_not_log_into_what_a_user_has_planted(plant):
    secret = write("/mnt/secret", "")
    run("mpilaunch slurm install --dir /mnt/hooks --log /tmp/log").quietly_succeeds()
    shell(f"{plant}; {SEGMENT}", user="alice").succeeds()
    job = run("mpilaunch clean --all-users --older-than 0 --log /tmp/log")
    assert (job.status, "--log: cannot append" in job.err, "/dev/shm/nccl-aB3dE9" in files()) == (2, True, True)
    hook("epilog")
    assert "/dev/shm/nccl-aB3dE9" not in files()
    mount("-t", "tmpfs", "tmpfs", STACKS / "product")
    hook("epilog")
    assert secret.read_text() == "" and os.lstat("/tmp/log").st_size in (0, len("/mnt/secret"))


def test_a_task_prologs_failure_reaches_the_log_and_the_status():
    profile = write("/mnt/site/p.yaml", "", 0o644)
    conf = {"SLURM_CONF": str(write("/mnt/slurm.conf", "\n".join(LINES), 0o644)), "PATH": f"{STACKS}/bin"}
    run(f"{INSTALL} -p {profile}").quietly_succeeds()
    profile.write_text("tmpdri: 1\n")
    assert hook("task-prolog", "alice") == ""
    profile.write_text("")
    hook("epilog")
    (entry,) = log()
    assert (entry["by"], entry["event"], "unknown key 'tmpdri'" in entry["message"]) == ("task-prolog", "failure", True)
    metrics = run("mpilaunch doctor --format prometheus", env=conf).succeeds().out
    assert 'mpilaunch_hook_failures_total{hook="task-prolog"} 1\n' in metrics
    assert 'mpilaunch_findings{rule="hook-failed",severity="warning"} 1\n' in metrics


def test_patterns_and_several_lines_are_chained_as_slurm_runs_them():
    for name in ("prolog.d/10 a", "prolog.d/20", "other"):
        write(f"/mnt/site/{name}", f'#!/bin/sh\necho {name}; test ! -e "/mnt/work/{os.path.basename(name)}"\n')
    write("/mnt/site/more.conf", 'prolog="other" # relative\n')
    conf = {"SLURM_CONF": str(write("/mnt/site/slurm.conf", "Prolog=/mnt/site/prolog.d/*\nInclude more.conf\n"))}
    refused = run(INSTALL, env=conf)
    advice = "--chain-prolog '/mnt/site/prolog.d/*' --chain-prolog /mnt/site/other"
    assert refused.status == 2 and f"add {advice}\n" in refused.err, refused
    assert "add --chain-prolog /mnt/site/other\n" in run(f"{INSTALL} --chain-prolog /mnt/site/prolog.d/*", env=conf).err
    run(f"{INSTALL} {advice}", env=conf).quietly_succeeds()
    write("/mnt/site/prolog.d/30", "#!/bin/sh\necho later\n")
    os.symlink("/mnt/hooks/prolog", "/mnt/site/prolog.d/40")
    assert hook("prolog") == "later\nprolog.d/20\nprolog.d/10 a\nother\n"
    os.unlink("/mnt/site/prolog.d/40")
    write("20", "")
    failed = run("/mnt/hooks/prolog")
    assert (failed.status, failed.out) == (1, "later\nprolog.d/20\n")

    # A second install must be told of all of them again.
    forgetful = run(f"{INSTALL} --chain-prolog /mnt/site/other")
    assert forgetful.status == 2 and "add --chain-prolog '/mnt/site/prolog.d/*'\n" in forgetful.err, forgetful
    assert "leads to mpilaunch's own" in run(f"{INSTALL} {advice} --chain-epilog /mnt/hooks/*").err

    # On lines of their own beside ours, they need no chain, and stay in what install prints.
    write(conf["SLURM_CONF"], "Prolog=/mnt/site/prolog.d/*\nProlog=/mnt/hooks/prolog\nProlog=other\n")
    assert "\nProlog=/mnt/site/other\n" in run(INSTALL, env=conf).quietly_succeeds().out
    assert hook("prolog") == ""


@pytest.mark.slow
def test_status_and_uninstall_follow_the_configuration(freezer):
    def status(options=""):
        job = run(f"mpilaunch slurm status --json {options}")
        rules = {each["rule"] for each in job.json["findings"] if each["severity"] == "error"}
        assert job.status == bool(rules), job
        return rules, {(each["installed"], each["configured"], each["working"]) for each in job.json["hooks"]}

    def refusal():
        job = run("mpilaunch slurm uninstall --dir /mnt/hooks")
        assert job.status == 2 and len(os.listdir("/mnt/hooks")) == 3, job
        return job.err

    cluster = Cluster(freezer)
    assert status() == ({"hook-inactive"}, {(False, False, False)})
    site = write("/mnt/site/epilog", "#!/bin/sh\ntouch /mnt/work/ran\n")
    run(f"{INSTALL} --chain-epilog {site}").quietly_succeeds()
    assert status("--dir /mnt/hooks") == ({"hook-inactive"}, {(True, False, True)})
    cluster.start_slurm(*LINES)
    assert status() == (set(), {(True, True, True)})
    shown = run("mpilaunch slurm status", user="alice").quietly_succeeds().out
    assert f"installed as /mnt/hooks/epilog, configured, working, runs {site}\n" in shown and "PrologFlags" in shown
    site.chmod(0o644)
    assert status()[0] == {"hook-failed"}
    site.chmod(0o755)
    assert not os.path.exists("ran")

    assert "Epilog=/mnt/hooks/epilog" in refusal() and f"{site}, which needs" in refusal()
    conf = SLURM / "etc/slurm.conf"
    conf.write_text(conf.read_text().replace("\n".join(LINES), f"Epilog={site}"))
    assert "the running scheduler still has" in refusal()
    run("scontrol reconfigure").succeeds()
    until(lambda: run("mpilaunch slurm uninstall --dir /mnt/hooks").status == 0)
    assert not os.path.exists("/mnt/hooks")
    assert completes(submit("echo $TMPDIR")) == "/tmp\n"
    assert run("sinfo -h -R").succeeds().out == ""


def test_installing_again_says_which_options_change():
    assert "options" not in run(f"{INSTALL} --log-only").quietly_succeeds().out
    assert "options" not in run(f"{INSTALL} --log-only").quietly_succeeds().out
    said = run("mpilaunch slurm install --dir /mnt/hooks").quietly_succeeds().out
    assert said.startswith("# The hooks' options were: --log-only --log /mnt/log\n# From now on they are: none\n")


def test_status_notices_a_python_that_users_cannot_run_and_runs_none_of_a_users():
    run(INSTALL).quietly_succeeds()
    python = write("/mnt/site/python", f'#!/bin/sh\nexec {STACKS}/product/bin/python "$@"\n', 0o700)
    planted = write("/mnt/home/alice/python", "#!/bin/sh\ntouch /mnt/work/ran\n")
    for name, other in (("task-prolog", python), ("epilog", planted)):
        script = Path("/mnt/hooks", name)
        script.write_text(re.sub(f"{STACKS}/product/bin/python3?", str(other), script.read_text()))
    found = run("mpilaunch slurm status --dir /mnt/hooks --json").json["hooks"]
    assert [each["working"] for each in found] == [True, False, False] and not os.path.exists("ran")


def test_a_directory_that_users_cannot_enter_is_refused_and_noticed():
    os.makedirs("/mnt/closed/hooks")
    os.chmod("/mnt/closed", 0o750)
    refused = run("mpilaunch slurm install --dir /mnt/closed/hooks").wait()
    assert (refused.status, "chmod o+x /mnt/closed" in refused.err) == (2, True), refused
    run(INSTALL).quietly_succeeds()
    os.chmod("/mnt/hooks", 0o700)
    assert shell("/mnt/hooks/task-prolog", user="alice").wait().status == 126
    found = run("mpilaunch slurm status --dir /mnt/hooks --json").json["hooks"]
    assert [state["working"] for state in found] == [True, False, True]


def test_a_log_that_is_a_directory_is_refused_and_noticed():
    run(INSTALL).quietly_succeeds()
    os.mkdir("/mnt/log")
    assert "/mnt/log, is a directory" in run("mpilaunch slurm status --dir /mnt/hooks").out
    refused = run(INSTALL).wait()
    assert (refused.status, "/mnt/log is a directory" in refused.err) == (2, True), refused
