import pytest

import general_text
from mpilaunch.model import finding


@pytest.fixture(autouse=True)
def findings_are_about_their_job(monkeypatch):
    made, make = [], finding.Finding
    monkeypatch.setattr(finding, "Finding", lambda *fields: made.append(make(*fields)) or made[-1])
    yield
    assert not [found for found in made if general_text.is_general(found.rule, found.message)]
