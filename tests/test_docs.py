"""The docs' examples run, and their links lead somewhere."""

import ast
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS
from jaxrl.cli import main
from jaxrl.data import readers
from jaxrl.planning.resolve import known_settings
from tests.benchmarking import in_process
from tests.pages import follow
from tests.support import ROOT
from tools import api_reference, settings_reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.slow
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


def converts(convert):
    """Whether episodes of two lengths, which need pickle, open after the docs' conversion."""
    shapes = {"obs": (4,), "acs": (), "rews": ()}
    np.savez(
        "old",
        **{n: np.array([np.ones((t, *x)) for t in (2, 3)], object) for n, x in shapes.items()},
    )
    convert("old.npz", "new.npz")
    return [len(episode.obs) for episode in readers.read("new.npz", None).episodes] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "leaves", "holds"),
    [
        ("guide", "cart.gif", lambda names: names["total"] > 5),
        (
            "usage",
            "runs/python/summary.json",
            lambda names: names["seeds"].mean_return.shape == (4,),
        ),
        ("loop", "perturbed.safetensors", lambda x: x["evolved"].mean() > x["fixed"].max()),
        ("run-files", "runs/ppo-Pendulum-v1-1/best.safetensors", None),
        ("long-runs", "runs/hopper/checkpoints/512", None),
        ("envs", "runs/shop/summary.json", lambda names: names["run"].summary["steps"] == 2048),
        ("env-parameters", "runs/plain", lambda names: names["gravity"][:, 0].tolist() == [8, 12]),
        ("networks", "runs/own/summary.json", lambda names: names["action"].shape == (8,)),
        ("algorithms", "runs/acrobot/summary.json", None),
        ("imitation", "runs/further/summary.json", lambda names: converts(names["convert"])),
        ("teams", "hunt.gif", lambda names: list(names["actions"]) == ["predator_0", "predator_2"]),
        ("structured-actions", "runs/paint/summary.json", None),
        ("export", "policy.onnx", lambda names: names["total"] > 5),
        ("tuning", "study/importance.png", lambda names: "lr" in names["tuned"].best),
        ("reports", "compared/table.tex", lambda names: len(names["report"].scores) == 8),
        ("results", "expert.npz", lambda names: names["action"] in (0, 1)),
    ],
)
def test_a_pages_examples_run(page, leaves, holds, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    names = follow(f"docs/{page}.md")
    assert Path(leaves).exists()
    assert holds is None or holds(names)


@pytest.mark.exhaustive(minutes=1)
def test_the_benchmark_examples_run():
    with in_process.children() as started:
        follow("docs/benchmarks.md")
    assert [x["algo"] for x in in_process.entries("paper")] == [*["ppo", "pqn"] * 2, "wide"]
    assert len(started) == len(list(Path().glob("*/*/*/*/finished"))) == 7


def test_the_settings_reference_is_what_the_code_declares():
    assert (ROOT / "docs/settings.md").read_text() == settings_reference.markdown(), (
        "run `make docs`"
    )


def test_the_api_reference_is_what_the_docstrings_say():
    assert (ROOT / "docs/api.md").read_text() == api_reference.markdown(), "run `make docs`"


def test_every_public_name_has_a_docstring_of_its_own():
    sources = {name: inspect.getsource(x) for name, x in api_reference.public_names()}
    assert len(sources) > 80
    assert [n for n, x in sources.items() if not ast.get_docstring(ast.parse(x).body[0])] == []


def test_the_table_for_newcomers_names_real_settings():
    table = (ROOT / "docs/migrating.md").read_text().partition("## Tasks")[0]
    ours = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert len(ours) > 20
    assert set(ours) <= {name for algo in ALGORITHMS for name in known_settings(algo)}


def test_the_changelog_opens_with_the_packages_version():
    assert (
        re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == jaxrl.__version__
    )
