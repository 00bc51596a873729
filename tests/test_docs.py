"""The docs' examples run, and their links lead somewhere."""

import re
import shlex

import pytest

from jaxrl.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_readmes_first_run_solves_cartpole(capsys):
    for line in blocks("README.md", "sh")[0].splitlines():
        if line.startswith("jaxrl "):
            main(shlex.split(line, comments=True)[1:])
    assert float(re.search(r"^return (\S+)", capsys.readouterr().out)[1]) >= 475


@pytest.mark.slow
def test_the_sweep_example_ranks_its_settings_and_scores_a_member(capsys):
    for line in blocks("docs/populations.md", "sh")[0].splitlines():
        main(shlex.split(line)[1:])
    printed = capsys.readouterr()
    assert len(re.findall(r"^ +[12] .* to .* lr=0\.0+3$", printed.err, re.MULTILINE)) == 2
    assert printed.out.startswith("return ")


@pytest.mark.slow
def test_the_python_examples_run():
    names = {}
    exec("\n".join(blocks("docs/usage.md", "python")), names)
    assert names["run"].summary["steps"] >= 30_000
    assert names["seeds"].mean_return.shape == (4,)
    assert names["best"].act(names["obs"]) in (0, 1)
