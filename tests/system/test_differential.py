"""A few dozen generated launches, bare and wrapped. scripts/differential runs any number."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import differential
import scripted

LAUNCHES = 36
SCRIPTS = 30


@pytest.mark.slow
@pytest.mark.long
def test_generated_launches_do_the_same_wrapped(freezer):
    differential.furnish(freezer)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(differential.compare, range(LAUNCHES)))
    differences = [report for verdict, report in results if verdict == "differs"]
    assert not differences, "\n".join(differences)
    assert [verdict for verdict, _ in results].count("same") > LAUNCHES / 2, "too few of the launches work at all"


@pytest.mark.slow
def test_generated_scripts_do_the_same_wrapped():
    scripted.furnish()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(scripted.compare, range(SCRIPTS)))
    differences = [report for verdict, report in results if verdict == "differs"]
    assert not differences, "\n".join(differences)
