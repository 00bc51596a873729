import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import jaxrl
from jaxrl.cli.commands import report_command
from jaxrl.reports import plot
from jaxrl.reports.command import report
from jaxrl.storage import benchmark_file
from tests import trivial
from tests.support import rows

as_built_in = trivial.as_built_in
HUMAN = {"Pong-v5": (-20.71, 14.6), "Breakout-v5": (1.72, 30.5)}


@pytest.fixture(autouse=True)
def figures(request, monkeypatch):
    """The figures by their names. They are slow to save, so only tests of their files do so."""
    drawn = {}
    if "files" not in request.node.name:
        monkeypatch.setattr(plot, "save_figure", lambda x, path: drawn.update({path.stem: x}))
    return drawn


def write(folder, scores, env="Pong-v5", algo="ppo", first=0, more="", steps=100, reached=None):
    """A run whose seeds score 0 at step 0, and `scores` at the step that it has `reached`."""
    path = Path(folder)
    path.mkdir(parents=True)
    seeds = list(range(first, first + len(scores)))
    head = f"algo = '{algo}'\nenv = '{env}'\nsteps = {steps}\neval_every = 50\nseeds = {seeds}\n"
    (path / "config.toml").write_text(head + more)
    end = reached or steps
    lines = "".join(f"{end},{member},-1,3,2\n" for member in range(len(scores)))
    (path / "metrics.csv").write_text(f"step,member,episode_return,episodes,seconds\n{lines}")
    lines = "".join(f"0,{n},0\n{end},{n},{x}\n" for n, x in enumerate(scores))
    (path / "evaluations.csv").write_text(f"step,member,mean\n{lines}")
    return path


def write_benchmark(folder, *runs):
    entries = [benchmark_file.Entry(*run[:3], steps=100, folder=run[3]) for run in runs]
    benchmark_file.write(Path(folder), entries)


def raw(env, *normalized):
    random, human = HUMAN[env]
    return [random + x * (human - random) for x in normalized]


def column(table, name):
    return dict(zip(table.algo, table[name], strict=True))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("suffix", ["svg", pytest.param("pdf", marks=pytest.mark.slow)])
def test_the_files_hold_the_scores_and_are_the_same_each_time(suffix):
    write("all/a1", raw("Pong-v5", 0.2, 1.2))
    write("all/a2", raw("Breakout-v5", 0.4), "Breakout-v5")
    write("all/a3", raw("Breakout-v5", 3), "Breakout-v5", first=1)
    write("all/b1", raw("Pong-v5", 0, 0.5), algo="pqn")
    write("all/b2", raw("Breakout-v5", 0.1, 0.2), "Breakout-v5", "pqn")
    report_command(["all", "--format", suffix])

    scores = [(x["algo"], x["env"], x["seed"]) for x in rows("report/scores.csv")]
    assert scores == [(a, e, s) for a in ("ppo", "pqn") for e in sorted(HUMAN) for s in "01"]
    normalized = pd.read_csv("report/scores.csv").normalized
    assert list(normalized) == pytest.approx([0.4, 3, 0.2, 1.2, 0.1, 0.2, 0, 0.5])
    ppo = pd.read_csv("report/aggregates.csv").iloc[0]
    assert list(ppo[["iqm", "median", "mean", "optimality_gap"]]) == [0.8, 1.2, 1.2, 0.35]
    assert (ppo.iqm_low, ppo.iqm_high) == (0.3, 2.1)  # Each has a chance of at least 1 in 16.
    assert column(pd.read_csv("report/improvement.csv"), "probability") == {
        "ppo": 0.875,
        "pqn": 0.125,
    }
    text = Path("report/report.md").read_text()
    assert "| ppo | 0.80 [0.30, 2.10] |" in text
    assert "| Breakout-v5 | 50.6 ± 52.9 | 6.04 ± 2.04 |" in text
    assert "| Pong-v5 | -20.7 | published | 14.6 | human |" in text
    assert "## Notes" not in text
    assert (
        r"Breakout-v5 & 50.6 $\pm$ 52.9 & 6.04 $\pm$ 2.04 \\"
        in Path("report/table.tex").read_text()
    )

    before = contents("report")
    assert sum(name.endswith(suffix) for name in before) == 5
    report(*sorted(Path("all").iterdir(), reverse=True), format=suffix)
    assert contents("report") == before
    report("all/a1", format=suffix)
    assert not Path(f"report/improvement.{suffix}").exists()


def test_the_figures_show_each_env_with_the_same_colour_for_an_algorithm(figures):
    write("all/a", [1, 3], algo="a2c")
    write("all/b", [5, 7])
    write("all/c", [10, 20], "Breakout-v5")
    report("all")
    for name, end in (("curves-steps", 100), ("curves-time", 2)):
        breakout, pong = figures[name].axes
        assert (breakout.get_title(), pong.get_title()) == ("Breakout-v5", "Pong-v5")
        ends = [(x.get_color(), *x.get_xydata()[-1]) for x in (*pong.lines, *breakout.lines)]
        assert ends == [("C0", end, 2), ("C1", end, 6), ("C1", end, 15)]
    (label,) = figures["improvement"].axes[0].get_yticklabels()
    assert label.get_text() == "ppo > a2c"
    profile = figures["profiles"].axes[0].lines[1]
    assert profile.get_ydata()[profile.get_xdata().searchsorted([0.7, 0.75, 0.8])].tolist() == [
        1,
        0.5,
        0,
    ]


def test_atari5_is_the_papers_formula():
    games = {"BattleZone": 14500, "DoubleDunk": -19, "NameThisGame": 4700, "Phoenix": 4200}
    for game, score in games.items():
        write(f"all/{game}", [score - 1, score + 1], f"{game}-v5")
    assert "atari5" not in report("all").aggregates
    write("all/Qbert", [1975], "ALE/Qbert-v5")
    per_cent = {0.3820: 34.858, 0.0679: 0, 0.3108: 41.824, 0.1241: 53.055, 0.0805: 13.627}
    expected = 10 ** sum(w * math.log10(1 + x) for w, x in per_cent.items()) - 1
    assert report("all").aggregates.atari5[0] == pytest.approx(expected / 100, rel=1e-4)


def test_missing_diverged_and_unequal_runs_are_named(capsys):
    summary = write("paper/wide/pong/0", [10, 12, 14]) / "summary.json"
    summary.write_text(json.dumps({"members": [{}, {"diverged": "NaN"}, {"eval_return": None}]}))
    write("paper/wide/breakout", [5, 6, 7], "Breakout-v5", reached=50)
    write("paper/ppo/pong", [1, 2], steps=200, more="env_kwargs = {noop_max = 1}")
    (write("paper/ppo/broken", [3], "Breakout-v5") / "metrics.csv").write_text("step\nx\n")
    write_benchmark(
        "paper",
        ("wide", "Pong-v5", [0, 1, 2], "wide/pong"),
        ("wide", "Breakout-v5", [0, 1, 2], "wide/breakout"),
        ("ppo", "Pong-v5", [0, 1, 2], "ppo/pong"),
        ("dqn", "Pong-v5", [0, 1], "dqn/pong"),
    )
    found = report("paper")
    starts = [
        "Missing: dqn on Pong-v5 (seeds 0, 1)",
        "Missing: ppo on Breakout-v5 (seed 0)",
        "Missing: ppo on Pong-v5 (seed 2)",
        "Diverged: wide on Pong-v5 (seeds 1, 2)",
        "Unfinished: wide on Breakout-v5 (seeds 0, 1, 2)",
        "Missing: dqn has nothing on Breakout-v5",
        "Unequal seeds: most have 3, but ppo on Pong-v5 has 2",
        "Unequal budgets on Pong-v5: ppo has 200 steps; wide has 100 steps",
        "Unequal env options on Pong-v5: ppo has env_kwargs.noop_max=1; wide has the defaults",
        "Unreadable: paper/ppo/broken/metrics.csv",
        "The aggregates leave out the envs on which not every algorithm has a score: Breakout-v5",
        "For lack of scores, there are no aggregates of dqn",
    ]
    assert [note[: len(x)] for note, x in zip(found.notes, starts, strict=True)] == starts
    shown = [
        capsys.readouterr().err,
        *(Path("report", x).read_text() for x in ("report.md", "table.tex")),
    ]
    assert all(start in text for start in starts for text in shown)
    assert found.scores.query("algo == 'wide'").score.tolist() == [5, 6, 7, 10, -20.71, -20.71]
    assert column(found.aggregates, "runs") == {"dqn": 0, "ppo": 2, "wide": 3}
    assert "| Breakout-v5 | - | - | 6.00 ± 1.00\\* |" in shown[1]

    part = report("paper/wide/breakout")
    assert set(part.scores.algo) == {"wide"}
    assert len(part.notes) == 1


@pytest.mark.parametrize(
    "text", ["[", "[]", '{"format_version": 2}', '{"format_version": 1, "runs": [{"algo": 1}]}']
)
def test_a_damaged_list_of_runs_is_named_and_the_runs_still_count(text):
    write("paper/a", [1])
    Path("paper/benchmark.json").write_text(text)
    found = report("paper")
    assert found.notes[0].startswith("Unreadable: paper/benchmark.json")
    assert found.scores.score.tolist() == [1]


def test_runs_that_differ_are_kept_apart_and_matched_across_envs():
    for env, preset in zip(HUMAN, (0.1, 0.2), strict=True):
        write(f"old/{env}", [1], env, more=f"lr = {preset}")
        write(f"old/{env}-more", [2], env, first=1, more=f"lr = {preset}\nlog_every = 7")
        write(f"old/{env}-fast", [3], env, first=2, more="lr = 0.5")
        write(f"new/{env}", [4], env, more=f"lr = {preset}")
        write(f"again/{env}", [5], env, more=f"lr = {preset}")

    def names(*folders):
        found = report(*folders)
        assert "are kept apart" in found.notes[-1]
        assert set(found.aggregates.envs) == {2}
        return found.scores.query("env == 'Pong-v5'").groupby("algo").score.agg(list).to_dict()

    assert names("old") == {"ppo": [1, 2], "ppo lr=0.5": [3]}
    assert names("new", "again") == {"ppo (new)": [4], "ppo (again)": [5]}
    assert names(*Path("new").iterdir(), *Path("again").iterdir()) == {"ppo": [4], "ppo #2": [5]}


def test_algorithms_without_a_shared_env_are_aggregated_apart():
    write("all/a", raw("Pong-v5", 0.5))
    write("elsewhere", raw("Breakout-v5", 2), "Breakout-v5", "pqn")
    Path("all/link").symlink_to("../elsewhere")
    Path("all/circle").symlink_to(".")
    found = report("all")
    assert column(found.aggregates, "iqm") == {"ppo": 0.5, "pqn": 2}
    assert "cannot be compared" in found.notes[-1]
    assert found.aggregates.iqm_low.isna().all()


def test_training_returns_score_all_runs_if_one_makes_no_evaluations():
    write("all/a", [7])
    run = write("all/b", [9], algo="pqn")
    (run / "config.toml").write_text("algo = 'pqn'\nenv = 'Pong-v5'\nsteps = 100")
    (run / "evaluations.csv").unlink()
    lines = "step,member,episode_return,episodes,seconds", "10,0,0,500,1", "20,0,2,90,2"
    (run / "metrics.csv").write_text("\n".join([*lines, "30,0,6,30,3", "100,0,,0,4", ""]))
    found = report("all")
    assert column(found.scores, "score") == {"ppo": -1, "pqn": 3}
    assert [x[:31] for x in found.notes] == ["All scores are training returns"]
    assert report("all", metric="eval_mean").scores.status.tolist() == ["done", "missing"]


def test_real_runs_are_scaled_from_a_random_policy_to_a_published_score():
    run = trivial.train(seeds="0:2", eval_every=128, sweep={"lr": [0.5, 1e30]}, out="runs/a")
    found = report("runs")
    (ends,) = found.references.itertuples()
    assert ends.random == pytest.approx(22.2, abs=3)  # The standard error is 1.
    assert (ends.reference, ends.reference_from) == (500, "RL Zoo's PPO")
    assert found.scores.algo.tolist() == ["trivial lr=0.5"] * 2 + ["trivial lr=1e+30"] * 2
    assert found.scores.status.tolist() == ["done"] * 2 + ["diverged"] * 2
    last = [member["eval_return"] for member in run.summary["members"][:2]]
    assert found.scores.score.tolist() == pytest.approx(last + [min(*last, ends.random)] * 2)
    trained = report("runs", metric="episode_return").scores.score[0]
    assert trained == pytest.approx(run.summary["members"][0]["mean_return"])


def test_an_env_of_ones_own_runs_only_with_trust():
    code = "from pathlib import Path\nfrom tests.probes import ProbeEnv\nPath('ran').touch()"
    Path("mine.py").write_text(code)
    env = f"{Path('mine.py').absolute()}:ProbeEnv"
    write("all/a", [6, 8], env)
    write("all/b", [9, 11], env, "pqn")
    found = report("all")
    assert not Path("ran").exists()
    assert "--trust" in found.notes[0]
    assert found.references.iloc[0].tolist() == [
        "ProbeEnv",
        0,
        10,
        "the runs' first returns",
        "the best mean here, by pqn",
    ]
    assert report("all", trust=True).scores.normalized.tolist() == [0.2, 0.6, 0.8, 1.2]


def test_given_references_replace_the_others_and_an_env_without_a_range_is_named():
    write("all/a", [5])
    write("all/b", [5], "Breakout-v5")
    Path("ends.csv").write_text("env,random,reference\nPong-v5,0,10\nBreakout-v5,,1\nPog-v5,0,1\n")
    found = report("all", references="ends.csv")
    assert found.aggregates.iqm.tolist() == [0.5]
    assert "unused: Pog-v5. Did you mean Pong-v5?" in found.notes[0]
    assert "leave out Breakout-v5, whose reference (1) is not above" in found.notes[1]
    shutil.copy("report/references.csv", "kept.csv")
    assert report("all", references="kept.csv").scores.equals(found.scores)


CLEAN = "algo,env,seed,score\nRainbow,Pong-v5,0,14.6\nRainbow,Pong-v5,1,-20.71\nppo,Pong-v5,,3\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").replace(",", " , ") + ",,,\r\n",
        "Table 3\n" + CLEAN.replace(",", ";").replace("algo", "Algo").replace("Pong-v5", "pong"),
        CLEAN.replace(",", "\t").replace("-20", "\N{MINUS SIGN}20").replace("Pong", "ALE/Pong"),
    ],
)
def test_baselines_join_the_tables_however_their_file_was_saved(text):
    write("a", raw("Pong-v5", 0.75))
    Path("paper.csv").write_bytes(text.encode())
    found = report("a", baselines="paper.csv")
    assert found.scores.score.tolist()[1:] == [14.6, -20.71, 3]
    assert list(column(found.aggregates, "iqm").items())[:2] == [("ppo", 0.75), ("Rainbow", 0.5)]
    assert found.aggregates.algo[2] == "ppo (paper)"
    assert found.notes == []


def test_a_baseline_that_lacks_an_env_takes_none_from_the_others():
    for env in HUMAN:
        write(f"all/{env}", [3], env)
    Path("paper.csv").write_text(CLEAN)
    found = report("all", baselines="paper.csv")
    assert column(found.aggregates, "envs") == {"ppo": 2, "Rainbow": 0, "ppo (paper)": 0}
    assert "Missing: Rainbow has nothing on Breakout-v5." in found.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algo,env\na,Pong-v5", "needs a header that names each of these once: algo, env, score"),
        ("algo,env,score\n", "no rows"),
        ("algo;env;score\na;Pong-v5;1,5", "line 2: score = '1,5': it must be a finite number"),
        ("algo,env,score\na,Pong-v5,1,500", "line 2: it has more cells than the header"),
        ("algo,env,score,\na,Pong-v5,1,500", "line 2: it has more cells than the header"),
        ("algo,env,score\n,Pong-v5,1", "line 2: its algo is empty"),
        ("algo,env,score\na,Pong-v5,1\n\na,pong,2", "line 4: a has a score on Pong-v5 already"),
        ("algo,env,score,seed\na,Pong-v5,1,x", "line 2: seed = 'x'"),
    ],
)
def test_bad_baselines_are_refused_before_anything_is_written(text, message):
    write("a", [1])
    Path("bad.csv").write_text(text)
    with pytest.raises(jaxrl.UsageError, match=message):
        report("a", baselines="bad.csv")
    assert not Path("report").exists()


def test_a_baselines_name_is_the_same_with_any_kind_of_space():
    write("a", [1])
    Path("b.csv").write_bytes("algo,env,seed,score\nA B,Pong-v5,0,1\nA\xa0B,Pong-v5,1,2".encode())
    assert column(report("a", baselines="b.csv").aggregates, "runs") == {"ppo": 1, "A B": 2}


def test_of_too_many_algorithms_the_figures_show_the_best(figures, monkeypatch):
    monkeypatch.setattr(plot, "MAX_CURVES", 2)
    for algo, score in (("a2c", 5), ("ppo", 1), ("pqn", 9)):
        write(f"all/{algo}", [score], algo=algo)
    assert report("all").notes == ["The figures show the 2 algorithms with the highest IQM."]
    for name in ("curves-steps", "profiles"):
        assert [x.get_text() for x in figures[name].axes[0].get_legend().texts] == ["pqn", "a2c"]


def test_nothing_of_the_users_is_replaced():
    write("a", [1])
    report("a")
    Path("mine").mkdir()
    Path("mine/scores.csv").write_text(CLEAN)
    before = contents("report"), contents("mine")
    for options, message in [
        ({"out": "mine"}, "mine/scores.csv, which no report wrote"),
        ({"out": "mine/scores.csv"}, "is not a folder"),
        ({"references": "report/references.csv"}, "which it reads"),
        ({"baselines": "absent.csv"}, "cannot read absent.csv"),
    ]:
        with pytest.raises(jaxrl.UsageError, match=message):
            report("a", **options)
    assert (contents("report"), contents("mine")) == before


def test_names_stay_text_in_all_files():
    name = r"=1|*a* _b_ <i>[c](d) `e` &lt; $\frac$ 5% #{~^}"
    write("paper/a", [1, 2])
    write("paper/b", [1, 3], algo="pqn")
    write_benchmark("paper", (name, "Pong-v5", [0, 1, 2], "a"))
    report("paper", format="svg")
    for table in ("scores", "aggregates", "improvement"):
        assert rows(f"report/{table}.csv")[0]["algo"] == f"'{name}"
    tokens = MarkdownIt().enable("table").parse(Path("report/report.md").read_text())
    texts = [[part.content for part in x.children] for x in tokens if x.children]
    assert texts.count([name]) == 4
    assert [f"Missing: {name} on Pong-v5 (seed 2), without a score."] in texts
    assert (
        r"=1\textbar{}{*}a{*} \_b\_ \textless{}i\textgreater{}{[}c{]}(d) `e` \&lt; "
        r"\$\textbackslash{}frac\$ 5\% \#\{\textasciitilde{}\textasciicircum{}\} & "
    ) in Path("report/table.tex").read_text()
    assert all(r"$\frac$" in file.read_text() for file in Path("report").glob("*.svg"))
