import re

import generated
import shipped
from mpilaunch.cli import clean, run
from mpilaunch.state.record import Launch
from sandbox import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_generated_tables_are_current():
    for name, lines in generated.tables().items():
        page = (DOCS / name).read_text()
        assert page == generated.inserted(page, lines), "run scripts/write-docs"
    for name, text in shipped.files().items():
        assert (REPOSITORY / name).read_text() == text, "run scripts/write-docs"


def test_options_and_record_fields_are_documented():
    text = "".join(path.read_text() for path in DOCS.glob("*.md"))
    options = [option.name for option in (*run.OPTIONS, *clean.OPTIONS) if option.name != "--help"]
    assert [name for name in (*options, *Launch._fields) if not re.search(rf"[` ]{name}\b", text)] == []
