import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

import jaxrl
from tests.support import ROOT, rows, train


def test_a_folder_of_runs_gives_tables_that_join():
    shutil.copytree(ROOT / "tests/storage/samples/v1", "all/old/one")
    sweep = {"hidden": [[8], [4, 4]]}
    given = {"backend": "envpool", "seeds": "5:7", "log_info": "env_id"}
    sizes = {"steps": 256, "num_envs": 4, "rollout_length": 16, "epochs": 1}
    jaxrl.train("ppo", "CartPole-v1", out="all/new", sweep=sweep, quiet=True, **given, **sizes)
    runs = jaxrl.read_runs("all", "all/new")

    settings = runs.settings
    assert settings[["run", "member", "seed"]].to_numpy().tolist()[:4] == [
        ["new", member, seed] for member, seed in enumerate([5, 6, 5, 6])
    ]
    assert settings.hidden[:4].tolist() == [(8,), (8,), (4, 4), (4, 4)]
    assert settings.env.tolist() == ["CartPole-v1"] * 4 + ["Pendulum-v1"]

    joined = runs.metrics.merge(settings, on=["run", "member"])
    old = joined[joined.run == "old/one"]
    assert old.entropy.tolist() == [float(x["entropy"]) for x in rows("all/old/one/metrics.csv")]
    assert old.step.tolist() == [64, 128, 192, 256]

    episodes = runs.episodes.query("member == 3")
    assert episodes.episode_return.tolist() == [
        float(x["r"]) for x in rows("all/new/3.monitor.csv")
    ]
    assert episodes.episode_length.tolist() == episodes.episode_return.tolist() != []
    assert episodes.info_env_id.nunique() == 4
    assert list(runs.evaluations) == ["run", "member"]
    assert [len(panel.lines) for panel in runs.plot("entropy").axes] == [2, 1]


def test_a_folder_without_runs_is_refused():
    with pytest.raises(jaxrl.UsageError, match="is not a run, and holds none"):
        jaxrl.read_runs(".")


def test_a_runs_summary_is_html_that_keeps_text_as_text():
    run = train(out="<b>")
    assert "&lt;b&gt;: 256 steps" in run._repr_html_()
    assert f"{run.summary['members'][0]['mean_return']:.2f}"[:-1] in run._repr_html_()


@pytest.mark.exhaustive(minutes=1)
def test_the_notebook_runs_under_a_real_kernel():
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=str(Path.cwd()), timeout=600)
    cells = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell]
    assert not [x.text for x in outputs if x.get("name") == "stderr"]
    shown = [x.data for x in outputs if "data" in x]
    bars = [x["text/html"] for x in shown if "<progress" in x.get("text/html", "")]
    assert len(bars) == 1
    assert 'value="20480" max="20480"' in bars[0]
    assert sum("<table" in x.get("text/html", "") for x in shown) >= 4
    assert any("image/png" in x for x in shown)
