"""The sandbox is the same on every machine."""

from pathlib import Path

import pytest

from cluster import Cluster
from harness import OPEN_MPIS, printed_to, run, write
from sandbox import replace, replace_accounts

# What a developer's machine may have in /etc.
ACCOUNTS = {
    "same names": {
        "passwd": "alice:x:1000:1000::/home/alice:/bin/false\nbob:x:999:999::/home/bob:/bin/false\n",
        "group": "alice:x:1000:\nbob:x:999:\nadmins:x:998:alice,bob\n",
        "shadow": "alice:!:19000::::::\nbob:*:19000:::::1:\n",  # one is locked, and the other has expired
    },
    "same numbers": {
        "passwd": "carol:x:2001:2001::/home/carol:/bin/false\ndave:x:2002:2002::/home/dave:/bin/false\n",
        "group": "carol:x:2001:\ndave:x:2002:\n",
    },
}


@pytest.mark.parametrize("clash", ACCOUNTS)
def test_the_machines_own_accounts_do_not_matter(clash):
    # This is inside a sandbox already, so the files that play the real machine's are only copies.
    for name, lines in ACCOUNTS[clash].items():
        replace(f"/etc/{name}", lines + Path("/etc", name).read_text())
    assert run("id -un 2001").out != "alice\n" or run("id -u alice").out != "2001\n"

    replace_accounts()
    cluster = Cluster(None).start_sshd()
    for name, uid in (("alice", 2001), ("bob", 2002)):
        login = cluster.on("n1", "ssh n2 'id; pwd'", name).succeeds()
        assert login.out == f"uid={uid}({name}) gid={uid}({name}) groups={uid}({name})\n/mnt/home/{name}\n"


# It makes a parent lose the race for its child's process group.
LATE_PARENT = """#include <sys/syscall.h>
#include <unistd.h>
int setpgid(pid_t pid, pid_t group) {
    for (int tries = 0; pid && tries < 1000 && !syscall(SYS_setpgid, pid, group); tries++) usleep(10000);
    return syscall(SYS_setpgid, pid, group);
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_open_mpis_race_with_ssh_shows_in_no_output(stack):
    cluster = Cluster(None).start_sshd()
    run(f"cc -shared -fPIC -o late.so {write('late.c', LATE_PARENT)}").succeeds()
    line = "LD_PRELOAD=$PWD/late.so mpirun -H n2 -n 1 echo ran"
    job = cluster.on("n1", f"{line}; {line} 2>&1 | tee log", "alice", stack).succeeds()
    assert "Warning: setpgid" in Path("log").read_text()
    assert (job.out, job.err, printed_to("log")) == ("ran\n" * 2, "", "ran\n")
