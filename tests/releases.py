"""What each release stored and offered, as scripts/record-release has kept it under tests/released/COMMIT."""

import json
import re
import shutil
from pathlib import Path

from harness import Job, run, write
from sandbox import REPOSITORY, STACKS

DIRECTORY = REPOSITORY / "tests/released"
# The sandbox may hide the repository, so the files are read before it is entered.
STORED = {
    release.name: {path.name: path.read_text() for path in release.iterdir()}
    for release in sorted(DIRECTORY.iterdir())
    if release.is_dir()
}
EVERY_KEY = (DIRECTORY / "every-key.yaml").read_text()
HOOKS = ("prolog", "task-prolog", "epilog")
SITE_PROFILE = "env: {set: {FROM_PROFILE: yes}}\n"
SITE_TASK_PROLOG = "#!/bin/sh\necho export FROM_SITE=yes\n"
CHAIN = "--chain-task-prolog /mnt/site/task-prolog"
_INSTALL_PREFIX = "PREFIX/bin/"  # stands in a stored hook for the place of the install


def furnish_site():
    write("/mnt/site/p.yaml", SITE_PROFILE, 0o644)
    write("/mnt/site/task-prolog", SITE_TASK_PROLOG)


def install_hooks(release, kind="plain"):
    """Put that release's scripts in place, as they are after an upgrade of the package."""
    for hook in HOOKS:
        write(
            f"/mnt/hooks/{hook}", STORED[release][f"{kind}.{hook}"].replace(_INSTALL_PREFIX, f"{STACKS}/product/bin/")
        )


def call_hook(name, user="root"):
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "2001", "TMPDIR": "/tmp", "PATH": None}
    return run([f"/mnt/hooks/{name}"], user=user, env=variables).quietly_succeeds().out


def fields(value, path=""):
    """Where the document has a value, and of which type. A null says only that the field exists."""
    found = {path}
    if isinstance(value, dict):
        for name, inner in value.items():
            found |= fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            found |= fields(inner, f"{path}[]")
    elif value is not None:
        kind = {bool: "boolean", int: "number", float: "number", str: "string"}[type(value)]
        found.add(f"{path} is a {kind}")
    return found


def _topology_with_a_gpu():
    xml = run("lstopo-no-graphics -i 'pack:1 [numa] core:2 pu:1' --of xml").succeeds().out
    gpu = (
        '<object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0302 [10de:20b0] [10de:134f] a1">'
        '<object type="OSDev" name="cuda0" osdev_type="5"/></object>'
    )
    return re.sub(r'<object type="Package".*>', lambda head: head[0] + gpu, xml)


def documents():
    """Every kind of JSON, from a machine with enough wrong with it that the lists have entries."""
    Job("mpilaunch mpirun -n 2 python $JOBS/hold.py go", user="alice").ranks(2)
    write("gpu.xml", _topology_with_a_gpu())
    write("log", "ERROR: Unexpected bus error encountered in worker.\n")
    settings = {"tmpdir.mode": "private", "limits.nofile": 1024, "shm.min_free": "100T", "cleanup.older_than": 0}
    write("p.yaml", json.dumps(settings))
    write("/dev/shm/nccl-abcdef", "dead")
    # The soft limit is lowered so that the plan has one to raise.
    launch, command = "prlimit --nofile=1000: mpilaunch -p ./p.yaml", "mpirun -n 1 true"
    run(f"{launch} --report report.json {command}").succeeds()
    run("mpilaunch --report failed.json mpiexec -n 2 python $JOBS/faults.py SIGKILL", "mpich")
    found = {
        "report": json.loads(Path("report.json").read_text()),
        "first-failure": json.loads(Path("failed.json").read_text()).get("first_failure"),
        "dry-run": run(f"{launch} --dry-run --json {command}").json,
        "clean": run("mpilaunch clean --json --dry-run --older-than 0").json,
        "ps": run("mpilaunch ps --json", user="alice").json,
        "doctor": run("mpilaunch doctor --json -p ./p.yaml", env={"HWLOC_XMLFILE": "gpu.xml"}).json,
        "explain-log": run("mpilaunch explain --json log").json,
        "explain-rule": run("mpilaunch explain --json hwloc-gl").json,
        "env": run("mpilaunch env --format json").json,
        "profile": run("mpilaunch profile show --json gpu-node").json["settings"]["tmpdir.mode"],
    }
    # A release that lacks one of these refuses the command.
    later = {
        "stacks": run("mpilaunch ps --stacks --json", user="alice"),
        "launch": run("mpilaunch --dry-run --json -n 2 python $JOBS/hello.py"),
    }
    found |= {name: job.json for name, job in later.items() if job.status == 0}
    if run("mpilaunch clean --older-than 0 --log trail").status == 0:
        found["audit-trail"] = [json.loads(line) for line in Path("trail").read_text().splitlines()]
    return found


def keys_and_choices():
    """Return the profile keys, their choices as KEY=WORD, and the names of the built-in profiles."""
    schema = run("mpilaunch profile schema").quietly_succeeds().json["properties"]
    choices = {f"{key}={word}" for key, rule in schema.items() for word in rule.get("enum", ())}
    listing = run("mpilaunch profile list").quietly_succeeds().out
    return {*schema, *choices, *re.findall(r"^[* ] (\w[\w-]*)", listing, re.M)}


def settings_of(profile):
    """Return the values that the profile in that text gives, by key."""
    write("every-key.yaml", profile)
    settings = run("mpilaunch profile show --json ./every-key.yaml").quietly_succeeds().json["settings"]
    return {name: setting["value"] for name, setting in settings.items() if "every-key.yaml" in setting["origin"]}


def record(interface, profile):
    """Inside a sandbox: return the files for the installed mpilaunch, by name."""
    interface = {
        **interface,
        "profiles": sorted(keys_and_choices()),
        "settings": settings_of(profile),
    }
    stored = {"profile.yaml": profile}
    job = "touch $TMPDIR/saved; cat /tmp/mpilaunch-2001/*.job; exit 1"
    stored["running.job"] = run(["mpilaunch", "--set", "tmpdir.mode=private", "sh", "-c", job], user="alice").out
    (kept,) = Path("/tmp/mpilaunch-2001").glob("*.kept")
    stored["failed.kept"] = kept.read_text()
    shutil.rmtree("/tmp/mpilaunch-2001")

    furnish_site()
    for kind, options in {"log-only": f"--log-only {CHAIN}", "plain": "", "site": "--profile /mnt/site/p.yaml"}.items():
        shutil.rmtree("/mnt/hooks", ignore_errors=True)
        run(f"mpilaunch slurm install --dir /mnt/hooks --log /mnt/log {options}").quietly_succeeds()
        for hook in HOOKS:
            text = Path("/mnt/hooks", hook).read_text()
            stored[f"{kind}.{hook}"] = text.replace(f"{STACKS}/product/bin/", _INSTALL_PREFIX)
    call_hook("task-prolog", "alice")
    (hooked,) = Path("/tmp/mpilaunch-2001").glob("*.job")
    stored["batch.job"] = hooked.read_text()
    call_hook("epilog")

    interface["fields"] = sorted(fields(documents()))
    return stored | {"interface.json": json.dumps(interface, indent=1) + "\n"}
