"""The roll-out guide's own commands take a real Slurm from no hooks to hooks and back."""

import os
import re
from pathlib import Path

import pytest

from batch import SLURMD, completes, submit
from cluster import NODES, SLURM, Cluster
from harness import run, shell, until
from sandbox import REPOSITORY, STACKS

GUIDE = REPOSITORY / "docs/rollout.md"
ROOT = Path("/mnt/root")
# The sandbox shares /etc and /var/log with the real machine, and no systemd runs in it.
RELOCATED = {
    "/opt/mpilaunch/": f"{STACKS}/product/",
    " /etc/": f" {ROOT}/etc/",
    " /var/log/": f" {ROOT}/var/log/",
    "systemctl enable --now": f"systemctl --root {ROOT} enable",
    "n[001-512]": "n[1-2]",
}
LITTER = "echo $TMPDIR; head -c 64 /dev/zero >/dev/shm/nccl-aB3dE9"


def relocated(text):
    return re.sub("|".join(map(re.escape, RELOCATED)), lambda found: RELOCATED[found[0]], text)


def blocks():
    return [relocated(block) for block in re.findall(r"^```\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)]


def quoted(start):
    """The command in the guide's sentences that begins so."""
    return relocated(re.search(f"`({start}[^`]*)`", GUIDE.read_text())[1])


def follow(block):
    return shell(f"set -e\n{block}").succeeds().out


@pytest.mark.slow
def test_the_guide_leads_from_logging_to_removal_and_no_job_fails(freezer):
    # The first block installs the package, which test_install.py covers.
    _, only_log, read_log, spare_tmpdirs, start_timer, look_at_all_nodes = blocks()
    for directory in ("etc/slurm", "etc/logrotate.d", "etc/tmpfiles.d", "etc/systemd/system", "var/log"):
        (ROOT / directory).mkdir(parents=True)
    cluster = Cluster(freezer).start_sshd()

    def litter():
        tmpdir = completes(submit(LITTER, options="-w n1")).strip()
        until(lambda: run("sinfo -h -t idle -o %D").out == "2\n", cluster.logs)
        return tmpdir

    lines = re.findall(r"^\w+=.*", follow(only_log), re.MULTILINE)
    cluster.start_slurm(*lines, slurmd_environment=SLURMD)
    for name in NODES:
        cluster.on(name, quoted("mpilaunch slurm status")).succeeds()
    assert litter() == "/tmp"
    assert "/dev/shm/nccl-aB3dE9" in cluster.files("n1")
    assert re.search(r"\talice\t1\t.*/dev/shm/nccl-aB3dE9", follow(read_log))

    follow(spare_tmpdirs)
    follow(only_log.replace(" --log-only", ""))
    assert litter().startswith("/tmp/mpilaunch-2001/")
    cluster.becomes_clean()

    follow(start_timer)
    assert (ROOT / "etc/systemd/system/timers.target.wants/mpilaunch-clean.timer").is_symlink()
    assert "n[1-2]" in follow(look_at_all_nodes)

    uninstall = quoted("mpilaunch slurm uninstall")
    assert run(uninstall).status == 2
    conf = SLURM / "etc/slurm.conf"
    conf.write_text(re.sub(r"^(Prolog|TaskProlog|Epilog)=.*\n", "", conf.read_text(), flags=re.MULTILINE))
    follow(quoted("scontrol reconfigure"))
    until(lambda: run(uninstall).status == 0)
    follow(quoted("mpilaunch clean --all-users"))
    assert os.listdir(ROOT / "etc/slurm") == []
    assert litter() == "/tmp"
    assert run("sinfo -h -R").succeeds().out == ""
