from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxrl import UsageError, read_runs
from jaxrl.cli import main
from jaxrl.reports import curves


def write(name, returns, settings="", tail="", env="Any"):
    """A run in progress, with a list of returns for each member: one every 100 steps and 2 s."""
    Path(name).mkdir(parents=True)
    Path(name, "config.toml").write_text(f'algo = "ppo"\nenv = "{env}"\n{settings}\n')
    lines = [
        f"{100 * row},{member},{x},{2 * row}\n"
        for member, own in enumerate(returns)
        for row, x in enumerate(own, 1)
    ]
    Path(name, "metrics.csv").write_text(
        f"step,member,episode_return,seconds\n{''.join(lines)}{tail}"
    )
    return Path(name)


def read(*runs, metric="episode_return", against="steps", smooth=1):
    return curves.read(runs, metric, against, smooth, pytest.fail)


def test_empty_cells_and_a_half_written_row_are_no_points():
    run = write("a", [["", 4, 6, 11]], tail="500,0,7")
    (band,) = (curve.band() for curve in read(run))
    assert (band.x.tolist(), band.middle.tolist()) == ([200, 300, 400], [4, 6, 11])
    band = read(run, against="time", smooth=2)[0].band()
    assert (band.x.tolist(), band.middle.tolist()) == ([4, 6, 8], [4, 5, 8.5])


def test_seeds_are_joined_within_a_sweep_and_across_runs_with_the_same_settings():
    sweep = write(
        "sweep", [[0, 0], [2, 2], [50, 60], [70]], 'seeds = "0:2"\nsweep = {lr = [0.1, 0.2]}'
    )
    more = write(
        "more",
        [[4, 4], [900, 900]],
        'seeds = "2:4"\nlr = 0.1\nlog_every = 7\ngamma_schedule = "constant"',
    )
    repeat, other = write("repeat", [[1]], "lr = 0.1"), write("other", [[1]], "seed = 9\nlr = 0.3")
    found = read(sweep, more, repeat, other)
    assert [list(curve.seeds) for curve in found] == [[0, 1, 2, 3], [0], [0, 1], [9]]
    joined, uneven = found[0].band(), found[2].band()
    assert joined.middle.tolist() == [3, 3]  # without the lowest and the highest of four
    assert (joined.low < 3).all()
    assert (joined.high > 3).all()
    np.testing.assert_array_equal(uneven[1:], [[60, 60], [50, 60], [70, 60]])


def test_evaluations_can_be_drawn_against_time():
    run = write("a", [[1, 2]])
    (run / "evaluations.csv").write_text("step,member,mean,std\n150,0,9,0\n300,0,8,0\n")
    band = read(run, metric="eval_mean", against="time")[0].band()
    assert (band.x.tolist(), band.middle.tolist()) == ([3, 6], [9, 8])
    with pytest.raises(UsageError, match="Did you mean episode_return"):
        read(run, metric="episode_retrun")


def test_the_command_draws_what_there_is_and_names_stay_text(capsys):
    runs = [write("_a $\\frac$", [[1, 2], [2, 5]], 'seeds = "0:2"'), write("b", [[3, 1]], "lr = 1")]
    empty = write("new", [])
    (empty / "metrics.csv").write_text("")
    main(["plot", *map(str, [*runs, empty]), "--out", "plots/a.svg"])
    assert "<!-- _a $\\frac$ (2 seeds) -->" in Path("plots/a.svg").read_text()
    assert "warning: new has no episode_return yet" in capsys.readouterr().err
    main(["plot", "b", "--x", "time"])
    assert Image.open("curves.png").width > 600
    Path("curves.png").write_text("mine")
    main(["plot", "b"])
    assert Path("curves.png").read_text() == "mine"
    assert Image.open("curves-2.png").width > 600
    with pytest.raises(SystemExit):
        main(["plot", "new"])
    assert "nothing to draw" in capsys.readouterr().err


def test_each_env_in_a_folder_of_runs_gets_a_panel():
    write("all/a", [[1, 2]], "lr = 0.1")
    write("all/b", [[3, 4], [5, 6]], 'seeds = "0:2"\nlr = 0.2')
    write("all/deep/c", [[700, 800]], "lr = 0.2", env="Other")
    first, second = read_runs("all").plot().axes
    assert (first.get_title(), second.get_title()) == ("Any", "Other")
    lines = [(x.get_color(), x.get_ydata()[-1]) for x in (*first.lines, *second.lines)]
    assert lines == [("C0", 2), ("C1", 5), ("C1", 800)]
    legend = [text.get_text() for text in second.get_legend().get_texts()]
    assert legend == ["ppo lr=0.1", "ppo lr=0.2 (1 to 2 seeds)"]
    main(["plot", "all", "--out", "all.svg"])
    assert "<!-- Other -->" in Path("all.svg").read_text()


def test_of_too_many_curves_the_highest_on_each_env_are_drawn():
    write("a", [[1000 + n] for n in range(31)], f"sweep = {{epochs = {list(range(1, 32))}}}")
    write("b", [[-5]], "epochs = 1", env="Other")
    with pytest.warns(UserWarning, match="of 31 curves, the 30 that end highest"):
        first, second = read_runs("a", "b").plot().axes
    assert sorted(x.get_ydata()[0] for x in first.lines) == [1000, *range(1002, 1031)]
    assert len(second.lines) == 1
