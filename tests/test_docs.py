import csv
import re

from benchmarks import accuracy, accuracy_page
from benchmarks.docs import DOCS


def test_the_accuracy_page_shows_the_recorded_runs_and_those_are_the_commands():
    with accuracy.SCORES.open(newline="", encoding="utf-8") as file:
        runs = list(csv.DictReader(file))
    page = (DOCS / "accuracy.md").read_text(encoding="utf-8")
    for lines in accuracy_page.blocks(runs).values():
        assert "\n".join([*lines, "<!-- end -->"]) in page
    planned = {
        (study.data, str(split), row, str(seed))
        for study in accuracy.STUDIES
        for split in study.splits
        for row in study.rows
        for seed in range(study.seeds)
    }
    assert {tuple(run.values())[:4] for run in runs} == planned


def test_links_lead_to_pages_and_headings():
    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, (page, path, anchor)


def test_no_generated_table_is_missing():
    for page in DOCS.glob("*.md"):
        assert not re.search(r"-->\n<!-- end -->", page.read_text("utf-8")), page
