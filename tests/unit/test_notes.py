"""What the hook notes of an exception, as read by an mpilaunch that knows nothing else of the process."""

import subprocess
import sys

import pytest

from mpilaunch.injected.hook import sitecustomize
from mpilaunch.processes import notes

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
