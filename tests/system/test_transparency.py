"""The job, and its caller, must see what they would see without mpilaunch."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import MODES, Job, alive, becomes_clean, job_environment, leftovers, named, run, shell, until, write

HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
STOPS = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@MODES
def test_exit_codes(mode):
    for code in (0, 1, 2, 124, 125, 127, 137, 255):
        job = run(f"mpilaunch {mode} sh -c 'exit {code}'")
        assert (job.status, job.out, job.err) == (code, "", "")


def test_death_by_each_signal_without_a_core_of_our_own():
    for number in sorted(set(range(1, 32)) - HARMLESS - STOPS | {signal.SIGRTMIN, signal.SIGRTMAX}):
        job = shell(f"ulimit -Sc unlimited; exec mpilaunch sh -c 'ulimit -Sc 0; kill -{int(number)} $$'")
        status = os.waitpid(job.pid, 0)[1]
        assert (os.WTERMSIG(status), os.WCOREDUMP(status)) == (number, False)
        assert job.err == "" or (f"died of {signal.Signals(number).name}" in job.err and job.err.count("\n") <= 2)
    assert leftovers() == []


def _is_idle(pid):
    """Nothing is pending, and the parent is back in its wait."""
    pending = re.search(r"ShdPnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return not int(pending, 16) and "sigtimedwait" in Path(f"/proc/{pid}/wchan").read_text()


@MODES
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(mode, send):
    job = Job(f"mpilaunch {mode} python $JOBS/signals.py").says("listening")
    numbers = [n for n in [*range(1, 32), signal.SIGRTMIN] if n not in (signal.SIGKILL, signal.SIGSTOP)] * 2
    for count, number in enumerate(numbers, 1):
        send(job.pid, number)
        job.says("got", count)
        until(lambda: _is_idle(job.pid))
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.wait().status == 7
    assert list(map(int, re.findall(r"got (\d+)", job.out))) == numbers


def test_pkill_by_name_reaches_the_job_once():
    job = Job("mpilaunch python $JOBS/signals.py").says("listening")
    for count, pattern in enumerate(["mpilaunch", "-f bin/mpilaunch"], 1):
        run(f"pkill -USR1 {pattern}").succeeds()
        job.says("got 10", count)
        until(lambda: _is_idle(job.pid))
    os.kill(job.pid, signal.SIGRTMAX)
    assert job.wait().out.count("got") == 2


def test_pkill_by_the_jobs_command_line_reaches_it_once():
    for wrapper in ("", "mpilaunch"):
        job = Job(f"{wrapper} python $JOBS/signals.py").says("listening")
        run("pkill -TERM -f signals.py").succeeds()
        job.says("got 15")
        until(lambda: _is_idle(job.pid))  # noqa: B023
        os.kill(job.pid, signal.SIGRTMAX)
        assert job.wait().out.count("got") == 1, job


def test_a_job_that_left_the_group_still_gets_group_signals():
    job = Job("mpilaunch setsid python $JOBS/signals.py").says("listening")
    os.killpg(job.pid, signal.SIGUSR1)
    job.says("got 10")


def test_a_signal_to_the_parent_reaches_the_caller():
    script = "trap 'echo caller' USR1; {} sh -c 'kill -USR1 $PPID; sleep 0.3; echo job'; true"
    assert shell(script.format("mpilaunch")).succeeds().out == shell(script.format("")).succeeds().out


def test_a_storm_of_signals_loses_no_status():
    job = Job("mpilaunch python $JOBS/signals.py").says("listening")
    storm = [signal.SIGUSR1, signal.SIGHUP, signal.SIGCHLD, signal.SIGWINCH, signal.SIGTERM, signal.SIGCONT]
    for count in range(20000):
        (os.kill if count % 5 else os.killpg)(job.pid, storm[count % len(storm)])
    os.kill(int(job.out.split()[1]), signal.SIGRTMAX)
    while job.status is None:  # and on through its clean-up
        os.kill(job.pid, signal.SIGUSR1)
    assert (job.status, job.err, leftovers()) == (7, "", [])


def test_a_passed_on_term_starts_no_kill_timer():
    job = Job("mpilaunch --grace 0 bash -c 'trap \"sleep 1; echo saved; exit 3\" TERM; echo up; while :; do :; done'")
    job.says("up").process.terminate()
    assert (job.wait().status, job.out) == (3, "up\nsaved\n")


def test_stopping_and_continuing_the_group():
    job = Job("mpilaunch python $JOBS/signals.py").says("listening")
    child = psutil.Process(int(job.out.split()[1]))
    os.killpg(job.pid, signal.SIGSTOP)
    until(lambda: child.status() == psutil.STATUS_STOPPED)
    os.kill(job.pid, signal.SIGCONT)
    job.says(f"got {int(signal.SIGCONT)}")


@MODES
def test_process_state_is_inherited(mode):
    def unusual():
        os.umask(0o027)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    line = "grep -E '^(Umask|SigBlk|SigIgn|Max )' /proc/self/status /proc/self/limits"
    for prepare in (None, unusual):
        bare = run(line, preexec_fn=prepare).succeeds()
        assert run(f"mpilaunch {mode} {line}", preexec_fn=prepare).quietly_succeeds().out == bare.out


@MODES
def test_process_group_and_pid(mode):
    job = run(f"mpilaunch {mode} cat /proc/self/stat").succeeds()
    fields = job.out.split()
    assert int(fields[4]) == job.pid
    assert (int(fields[0]) == job.pid) == bool(mode)


def test_an_execed_job_has_no_unknown_child():
    assert "ChildProcessError" in run("mpilaunch --exec python -c 'import os; os.wait()'").err


@MODES
def test_descriptors_are_the_same(mode):
    for redirections in ("7>seven 200</etc/passwd", "<&- 2>&-"):
        script = "{} ls /proc/self/fd " + redirections
        assert shell(script.format(f"mpilaunch {mode}")).succeeds().out == shell(script.format("")).succeeds().out
    assert shell(f"mpilaunch {mode} cat <(echo piped) - <<<typed").succeeds().out == "piped\ntyped\n"
    assert shell(f"mpilaunch {mode} sh <(echo echo script)").succeeds().out == "script\n"


@MODES
def test_a_closed_pipe_shows_at_once(mode):
    job = shell(f"mpilaunch {mode} yes | head -1; echo ${{PIPESTATUS[0]}}").succeeds()
    assert (job.out, job.err) == ("y\n141\n", "")
    job = Job(f"mpilaunch {mode} sh -c 'exec >&-; sleep 600'", stdout=subprocess.PIPE)
    assert job.process.stdout.read() == b""
    assert alive(job.pid)


@MODES
def test_bytes_that_are_not_utf8(mode):
    odd = os.fsdecode(b"\xff\xfe caf\xe9\n$(x) '")
    for locale in ("C", "C.UTF-8"):
        argv = ["mpilaunch", *mode.split(), "sh", "-c", 'printf "%s|%s|%s" "$1" "$2" "$ODD"', "-", odd, ""]
        assert run(argv, env={"ODD": odd, "LANG": locale}).quietly_succeeds().out == f"{odd}||{odd}"


def test_only_planned_variables_are_added():
    extra = {"a.b": "1", "BASH_FUNC_module%%": "() { :; }", "EMPTY": ""}
    bare = dict(entry.split("=", 1) for entry in run("env -0", env=extra).out.split("\0") if entry)
    wrapped = job_environment(env=extra)
    assert wrapped.items() >= bare.items()
    assert wrapped.keys() - bare.keys() == {
        *("TMPDIR", "HWLOC_COMPONENTS", "OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"),
        *("MPILAUNCH_JOB", "MPILAUNCH_REPLACED"),
    }
    assert job_environment(env={**extra, "MPILAUNCH_DISABLE": "1"}) == {**bare, "MPILAUNCH_DISABLE": "1"}


def test_the_jobs_modules_do_not_shadow_ours():
    for name in ("yaml", "psutil", "json", "signal", "typing", "resource", "ctypes"):
        write(f"lib/{name}.py", "raise SystemExit('shadowed')")
    write("own.yaml", "extends: gpu-node")
    for start in ("mpilaunch", "$STACKS/product/bin/python -m mpilaunch"):
        if start != "mpilaunch" and sys.version_info < (3, 11):
            os.unlink("lib/typing.py")  # there `python -m` itself imports it, before our code runs
        script = f"STACKS=$(dirname $(command -v mpilaunch))/..; cd lib; {start} -p ../own.yaml printenv PYTHONPATH"
        job = shell(script + f" && {start} ps", env={"PYTHONPATH": "/mnt/work/lib"}).quietly_succeeds()
        assert job.out == "/mnt/work/lib\nNo MPI jobs.\n"


def test_a_script_without_a_shebang_runs_as_in_a_shell():
    write("plain", "echo ran $1")
    assert run("mpilaunch ./plain it").quietly_succeeds().out == "ran it\n"


def test_as_pid_1():
    job = run("unshare --pid --fork --mount-proc mpilaunch sh -c 'kill $$'")
    assert (job.status, job.err) == (128 + signal.SIGTERM, "")
    becomes_clean()


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["exec {}", "set -m; {}; exit"], ids=["session", "shell"])
def test_mpichs_abort_kills_its_process_group_but_not_the_status(caller):
    line = "python $JOBS/abort.py"
    # Bare, the singleton races with the KILL that it has asked for, and nearly always wins.
    until(lambda: shell(caller.format(line), "mpich").wait().status == 3)
    bare = shell(caller.format(f"{line} never"), "mpich").says("universe")
    os.killpg(os.getpgid(named("python")[-1].pid), signal.SIGTERM)
    bare.wait()
    run("mpilaunch clean --older-than 0").succeeds()
    until(lambda: shell(caller.format(f"mpilaunch --report r.json {line}"), "mpich").wait().status == 3)
    assert json.loads(Path("r.json").read_text())["status"] == 3
    waiting = shell(caller.format(f"mpilaunch {line} never"), "mpich").says("universe")
    (wrapper,) = named("mpilaunch")
    os.killpg(wrapper.pid, signal.SIGTERM)
    assert waiting.wait().status == bare.status
    becomes_clean()
