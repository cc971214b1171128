"""Hosts' patterns, other schedulers and the search for a faulty node. All of the facts here are invented."""

import pytest

from mpilaunch.cli import nodes
from mpilaunch.doctor import across, fleet, health
from mpilaunch.integrations import host_lists, schedulers
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import finding

HOSTS = [f"n{number}" for number in range(1, 513)]


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("gpu[001-128]", "gpu001 gpu064 gpu128", "gpu1 gpu64 gpu129 gpu0064 xgpu064"),
        ("n[8-11,20]", "n8 n10 n20", "n1 n08 n12 n2"),
        ("r[1-2]n[01-16]*", "r1n01 r2n16-ib", "r3n01 r1n1"),
        ("n[1-2],login?", "n2 login1", "n3"),
        # These meant the same before there were ranges.
        ("n[0-9]*", "n0 n512", "nx"),
        ("n[135]", "n1 n5 n135", "n2"),
        ("n[0-35-9][a-c]", "n3a n5c", "n4a"),
        ("n[!1]", "n2", "n1"),
    ],
)
def test_host_patterns(pattern, matching, others):
    assert host_lists.check_pattern(pattern) == pattern
    names = f"{matching} {others}".split()
    assert [name for name in names if host_lists.matches_pattern(pattern, name)] == matching.split()


@pytest.mark.parametrize("pattern", ["gpu[128-001]", "gpu[001-128", "gpu[1-]", "gpu[1,,2]", "n" + "[1-99]" * 5])
def test_a_faulty_range_is_refused(pattern):
    with pytest.raises(ValueError, match=r"range|bracket"):
        host_lists.check_pattern(pattern)


class Machine:
    hostname = "n1"

    def __init__(self, environ, answers=()):
        self.environ, self._answers = environ, dict(answers)

    def text(self, path):
        return self._answers.get(path, "")

    def which(self, word):
        return word

    def real_path(self, path):
        return path

    def output(self, argv, depends_on):
        return next((answer for word, answer in self._answers.items() if word in argv), "")


PBS = {"PBS_JOBID": "7.head", "PBS_NODEFILE": "file", "PBS_QUEUE": "q"}
LSF = {"LSB_JOBID": "7", "LSB_QUEUE": "q"}
FLUX = {"FLUX_URI": "local:///tmp/flux", "FLUX_ENCLOSING_ID": "f2Xk"}


@pytest.mark.parametrize(
    ("environ", "answers", "name", "slots", "spreads"),
    [
        (PBS, {"file": "n1.example.org\n" * 2}, "pbs", {"n1.example.org": 2}, False),
        (PBS, {"file": "n1\nn2\nn2\n"}, "pbs", {"n1": 1, "n2": 2}, True),
        (PBS, {"file": "n2\n"}, "pbs", {"n2": 1}, True),  # the script runs on a service node
        (PBS, {}, "pbs", {}, True),
        (LSF | {"LSB_MCPU_HOSTS": "n1 4 "}, {}, "lsf", {"n1": 4}, False),
        (LSF | {"LSB_MCPU_HOSTS": "n1 1 n2 42"}, {}, "lsf", {"n1": 1, "n2": 42}, True),
        (LSF | {"LSB_HOSTS": "n1 n1"}, {}, "lsf", {"n1": 2}, False),
        (LSF | {"LSB_DJOB_HOSTFILE": "file"}, {"file": "n1\nn2\n"}, "lsf", {"n1": 1, "n2": 1}, True),
        (FLUX, {"hostlist": "n[1-2]\n", "resource": "16\n", "--parent": "q\n"}, "flux", {"n1": 8, "n2": 8}, True),
    ],
)
def test_other_schedulers(environ, answers, name, slots, spreads):
    machine = Machine(environ, answers)
    assert schedulers.allocation(environ).scheduler == name
    assert {each.host: each.tasks for each in schedulers.get(name).slots(machine)} == slots
    assert schedulers.placement(machine).partition == "q"
    assert schedulers.has_other_nodes(environ, machine) == spreads


@pytest.mark.parametrize(
    ("shown", "has_ended"),
    [
        ("slurm_load_jobs error: Invalid job id specified\n", True),
        ("JobId=7 JobName=a JobState=NODE_FAIL Reason=None\n", True),
        ("JobId=7 JobName=a JobState=SUSPENDED Reason=None\n", False),
        ("JobId=7 JobName=a JobState=COMPLETING Reason=None\n", False),
        ("JobId=7 JobName=a JobState=FAILED Invalid job id specified JobState=RUNNING\n", False),
        ("JobId=7 HetJobId=7 JobState=CANCELLED\nJobId=8 HetJobId=7 JobState=RUNNING\n", False),
        ("JobId=7 ArrayJobId=7 JobState=COMPLETED\nJobId=8 ArrayJobId=7 JobState=RUNNING\n", True),
        ("slurm_load_jobs error: Unable to contact slurm controller (connect failure)\n", False),
        ("", False),
    ],
)
def test_only_slurms_own_word_proves_that_a_job_has_ended(shown, has_ended):
    assert bool(schedulers.get("slurm").proof_of_end("7", Machine({}, {"7": shown}))) == has_ended


@pytest.mark.parametrize("fails_alone", [True, False])
@pytest.mark.parametrize(
    ("count", "faulty"), [(512, {"n512"}), (512, {"n7", "n300"}), (3, {"n1"}), (3, {"n3"}), (5, set())]
)
def test_a_failure_is_narrowed_down_to_its_nodes(count, faulty, fails_alone):
    def passes(group):
        return not faulty.intersection(group) or (len(group) == 1 and not fails_alone)

    assert {host for each in across.suspect_nodes(HOSTS[:count], passes) for host in each.hosts} == faulty


def test_the_search_has_an_end_where_every_node_fails():
    tried = []
    found = across.suspect_nodes(HOSTS, lambda group: tried.append(group))
    assert len(tried) <= across.MAX_TRIALS
    assert [host for each in found for host in each.hosts] == HOSTS


def test_equal_nodes_fold_into_one_line():
    (odd,) = fleet.differences({host: {"libmpi": "b" if host == "n512" else "a"} for host in HOSTS})
    assert (odd.hosts, odd.evidence) == (("n512",), ("n512: b", "n[1-511]: a"))
    said = dict.fromkeys(HOSTS, "fine") | {"n512": odd.message}
    assert nodes.summary(said) == ["n[1-511] fine", "n512: libmpi differs"]


def test_a_health_line_holds_nothing_that_a_shell_would_run():
    line = health.health_line([finding("hook-failed", Severity.ERROR, 'a\'; `b` $(c) "d" \\\n' + "e" * 999)])
    assert line.startswith("ERROR: a; _b_ _(c) _d_ __e") and len(line) == 400
