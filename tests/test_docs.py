"""The manual's snippets run, its links lead somewhere, and its reference is the schema's."""

import re
from pathlib import Path

import pytest

from headrace.configs import result_keys
from headrace.configs.reference import reference
from headrace.run.preparation.loading import load_trials

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_and_its_links_exist(page):
    text = page.read_text()
    # The tutorial's snippets need its commands, so `test_tutorial.py` runs both.
    snippets = [] if page.name == "tutorial.md" else re.findall(r"```(python|yaml)\n(.*?)```", text, re.S)
    for language, code in snippets:
        if language == "python":
            exec(code, {"__name__": "snippet"})
        else:
            Path("snippet.yaml").write_text(code)
            assert load_trials("snippet.yaml")[0].notices == []
    for target, _, heading in re.findall(r"\]\(([\w/.-]+)(#([\w-]+))?\)", text):
        assert (page.parent / target).exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert heading in [each.lower().replace(" ", "-") for each in headings]


def test_the_files_classes_and_methods_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    source = "".join((ROOT / path).read_text() for path in paths)
    methods = set(re.findall(r"`([A-Z]\w+)\.(\w+)`", text))
    assert len(methods) > 10
    for class_name, method in methods:
        body = re.search(rf"^class {class_name}\b.*?(?=^\S|\Z)", source, re.M | re.S)
        assert f"def {method}(" in body[0], f"{class_name}.{method}"


def test_the_config_reference_is_up_to_date():
    assert (ROOT / "docs/config-reference.md").read_text() == reference() + "\n"


def keys_in(cell):
    """Spells out a cell such as `a/b_mean`, `_min`, `c`, whose later names share the group or the stem before them."""
    keys = []
    for name in re.findall(r"`([\w/]+)`", cell):
        if keys and name.startswith("_"):
            name = keys[-1].rpartition("_")[0] + name
        elif keys and "/" not in name and "/" in keys[-1]:
            name = f"{keys[-1].rpartition('/')[0]}/{name}"
        keys.append(name)
    return keys


def test_every_result_key_has_a_row_in_the_table_under_its_whole_name():
    section = (ROOT / "docs/results.md").read_text().partition("## Result keys")[2].partition("\n## ")[0]
    documented = {key for cell in re.findall(r"^\| (.*?) \|", section, re.M) for key in keys_in(cell)}
    scheduled = {result_keys.EPSILON, *result_keys.LEARNING_RATES.values()}
    assert {*result_keys.METRICS, *result_keys.EVALUATION_METRICS, *scheduled} - documented == set()
