"""Plans and findings, from the facts of recorded launches."""

import json

import pytest

import recorded
from launches import LAUNCHES
from mpilaunch.model import codec
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan


def named(*beginnings):
    return pytest.mark.parametrize("name", [name for name in recorded.NAMES if name.startswith(beginnings)])


def changes(name):
    return {change.name: change.value for change in recorded.judged(name).plan.changes}


@named("")
def test_the_plan_is_the_expected_one_and_all_of_it_survives_json(name):
    assert recorded.text(name) == (recorded.DIRECTORY / f"{name}.txt").read_text(), "run scripts/record-cases"
    facts, plan, _ = recorded.judged(name)
    for kind, record in ((Facts, facts), (Plan, plan)):
        assert codec.decode(kind, json.loads(json.dumps(codec.encode(record)))) == record


def test_every_launch_is_recorded_and_every_position_is_among_them():
    assert set(recorded.NAMES) == set(LAUNCHES)
    assert {recorded.judged(name).facts.position for name in recorded.NAMES} == set(Position)


@named("transport-", "hosts", "allocation-", "srun-", "unknown-option")
def test_no_fabric_is_skipped_where_the_setting_could_travel_or_the_user_has_chosen(name):
    assert [each for each in changes(name) if each.endswith(("_mtl", "_btl", "_EVENTS"))] == []


def test_fabrics_are_skipped_otherwise():
    assert changes("singleton-ompi5").items() >= {"OMPI_MCA_mtl": "^ofi", "OMPI_MCA_btl": "^ofi"}.items()
    assert changes("singleton-mpich")["UCX_MEM_EVENTS"] == "no"


@named("container", "submitted", "unknown-option")
def test_what_runs_out_of_sight_gets_no_private_path(name):
    facts, plan, _ = recorded.judged(name)
    assert (plan.directories, plan.argv) == ((), facts.command.argv)
    assert [value for value in changes(name).values() if "mpilaunch-" in value] == []


def test_a_finding_names_its_host_and_rank():
    (mismatch, *_) = recorded.judged("srun-none-inside-ompi5").findings
    assert (mismatch.rule, mismatch.hosts, mismatch.ranks) == ("srun-pmi-mismatch", ("n1",), (0,))
