import os
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import cluster
import general_text
import harness
import sandbox
from harness import GLITCHES, STARTED, until


@pytest.fixture
def freezer():
    with cluster.cgroup() as path:
        yield path


def _limited(controller, old, new):
    """A cgroup below our own, with these settings for version 1 or 2. Cgroups outlive a sandbox."""
    own = {line.split(":")[1]: line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    mount = next((names for names in own if controller in names.split(",")), "")
    path = Path("/sys/fs/cgroup", mount, own[mount].lstrip("/") if mount else "", f"mpilaunch-test-{os.getpid()}")
    path.mkdir()
    try:
        for name, value in (old if mount else new).items():
            if (path / name).exists():  # there may be no swap
                (path / name).write_text(value)
        yield path
    finally:
        until(lambda: not (path / "cgroup.procs").read_text())
        path.rmdir()


@pytest.fixture
def memory_cgroup():
    old = {"memory.limit_in_bytes": "256M", "memory.swappiness": "0"}
    yield from _limited("memory", old, {"memory.max": "256M", "memory.swap.max": "0"})


@pytest.fixture
def cpu_cgroup():
    yield from _limited("cpu", {"cpu.cfs_quota_us": "100000"}, {"cpu.max": "100000 100000"})


def _beyond_sample(rows, count):
    """All but that many rows of a table. Each row of the sample has the values that it has the fewest of so far."""
    rest, taken = list(rows), Counter()
    for _ in range(count):
        row = min(rest, key=lambda each: sum(taken[value] for value in _values(each)))
        taken.update(_values(row))
        rest.remove(row)
    return rest


def _values(row):
    return [(name, repr(value)) for name, value in row.callspec.params.items()]


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    tables = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sample"):
            tables[item.function, marker.args[0]].append(item)
    for (_, count), rows in tables.items():
        for row in _beyond_sample(rows, min(count, len(rows))):
            row.add_marker(pytest.mark.exhaustive)
    # Start with the longest tests, so that no worker is still busy with one when the others have finished.
    items.sort(key=lambda item: (not item.get_closest_marker("long"), not item.get_closest_marker("slow")))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Every test in this directory runs in a machine of its own."""
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}

    def test():
        pyfuncitem.obj(**arguments)
        printed = (harness.printed_to(file.name) for own in STARTED for file in own)
        assert not [found for text in printed for found in general_text.in_output(text)]

    failure = sandbox.call(test)
    pyfuncitem.user_properties += [("glitch", line) for line in os.pread(GLITCHES, 2**16, 0).decode().splitlines()]
    os.ftruncate(GLITCHES, 0)
    os.lseek(GLITCHES, 0, os.SEEK_SET)
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
