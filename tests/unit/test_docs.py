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


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in (*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
