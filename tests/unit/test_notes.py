"""What the hook notes of an exception, as read by an mpilaunch that knows nothing else of the process."""

import os
import subprocess
import sys

import pytest

from mpilaunch.injected.hook import sitecustomize
from mpilaunch.processes import notes
from mpilaunch.system import linux, processes

SECRET = "Zq81xxKw3"


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["--api-key", SECRET], {}),
        ([f"--token={SECRET}"], {}),
        ([f"pg://me:{SECRET}@db"], {}),
        ([], {"DATABASE": f"pg://me:{SECRET}@db"}),
    ],
)
def test_the_secrets_of_the_failed_process_are_hidden(arguments, variables):
    program = f"import sys; del sys.argv[1:]; print(flush=True); input(); raise OSError('{SECRET} in epoch12')"
    environ = {"PYTHONPATH": sitecustomize.DIRECTORY, sitecustomize.VARIABLE: sitecustomize.RANK, **variables}
    argv = [sys.executable, "-B", "-c", program, "--name", "epoch12", *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, env=environ, **pipes) as process:
        process.stdout.readline()
        with open(notes.open_for(process.pid), "rb") as held:
            process.communicate(b"\n")
            assert notes.read(held.fileno()).text == "OSError: (hidden) in epoch12"


def test_a_descriptor_whose_number_is_reused_after_the_listing_is_left_alone(monkeypatch):
    """A starting rank moves its notes to a high number, and its next pipe gets the low one."""
    numbers = [linux.memory_file(name) for name in ("mpilaunch-notes", "mpilaunch-variables")]
    os.write(numbers[1], b"RANK=1\0")
    opened = notes.open_for(os.getpid())
    assert os.path.sameopenfile(opened, numbers[0]) and notes.variables(os.getpid()) == {"RANK": "1"}
    os.close(opened)

    listing = processes.descriptors(os.getpid())
    monkeypatch.setattr(processes, "descriptors", lambda pid: listing)
    reader, writer = os.pipe()
    os.write(writer, b"RANK=2\0")
    os.close(writer)
    for number in numbers:
        os.dup2(reader, number)
    assert (notes.open_for(os.getpid()), notes.variables(os.getpid())) == (None, {})
    assert os.read(reader, 64) == b"RANK=2\0"
    for number in (*numbers, reader):
        os.close(number)
