import sys
from pathlib import Path

from jaxrl.loggers.base import MemberInfo, Progress, RunInfo
from jaxrl.loggers.console import Console
from jaxrl.loggers.progress_bar import ProgressBar


def started(members=1):
    bar = ProgressBar()
    bar.start(RunInfo(Path(), {}, (MemberInfo(0, {}, "", 0),) * members, ("train",), (), 0.0))
    return bar


def test_a_terminal_gets_a_bar_and_messages_stay_plain_text_above_it(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    message = "[red]run[/red] :smile:" + " long" * 40
    bar = started()
    bar.progress(Progress(250, 1000, 50.0, -20.5, None))
    Console(quiet=False).say(message)
    bar.close()
    shown = capsys.readouterr().err
    assert "━" in shown
    assert "250/1,000 steps  50 steps/s  return -20.5  0:00:15 left" in shown
    assert f"\x1b[2K{message}\n" in shown, "the bar's line is erased first"


def test_a_file_gets_a_line_now_and_then_and_the_end_once(capsys):
    bar = started(members=2)
    for step in (10, 20, 99, 99):
        bar.progress(Progress(step, 99, 1.0, 7.0, 8.0))
    assert capsys.readouterr().err.splitlines() == [
        "10/99 steps  1 steps/s  median return 7  evaluation 8  0:02:58 left",
        "99/99 steps  1 steps/s  median return 7  evaluation 8  0:00:00 left",
    ]
