"""The manual's snippets run, its links lead somewhere, and its reference is the schema's."""

import re
from pathlib import Path

import pytest

from headrace.configs import metrics
from headrace.configs.reference import reference
from headrace.configs.trials import load_experiments

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_and_its_links_exist(page):
    text = page.read_text()
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", text, re.S):
        if language == "python":
            exec(code, {"__name__": "snippet"})
        else:
            Path("snippet.yaml").write_text(code)
            assert load_experiments("snippet.yaml")[0].notices == []
    for target, _, heading in re.findall(r"\]\(([\w/.-]+)(#([\w-]+))?\)", text):
        assert (page.parent / target).exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert heading in [each.lower().replace(" ", "-") for each in headings]


def test_the_config_reference_is_up_to_date():
    assert (ROOT / "docs/config-reference.md").read_text() == reference() + "\n"


def test_every_result_key_is_documented():
    text = (ROOT / "docs/results.md").read_text()
    names = [re.sub("episode_return_(min|max)", r"`_\1", key.rpartition("/")[2]) for key in metrics.METRICS]
    assert [name for name in names if name not in text] == []
