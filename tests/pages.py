"""Runs the examples on a page of the docs, as a reader would."""

import re
import shlex
from pathlib import Path

from jaxrl.cli import main
from tests.support import ROOT


def small(words):
    """Returns the command with a short budget, unless it has none."""
    if words[0] in ("train", "benchmark") and "inf" not in words:
        return [*words, "--steps=256", "--num-envs=4", "--rollout-length=16"]
    if words[0] == "tune":
        return [*words, "--steps=256", "--trials=4", "--leaders=1", "--leader-seeds=1"]
    return [*words, "--steps=512"] if words[0] == "resume" and "--steps" in words else words


def code_blocks(page):
    """Yields the language and the text of each block, and the file's name if it starts with one."""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        named = re.match(r"(?:#|<!--) (\S+\.\w+)(?: -->)?\n", text)
        yield language, text, named and named[1]


def save_files(page):
    for _, text, name in code_blocks(page):
        if name:
            Path(name).write_text(text)


def follow(page):
    """Saves the page's files, runs its other blocks, and returns the Python variables."""
    names = {}
    for language, text, name in code_blocks(page):
        if name:
            Path(name).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            for line in text.splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program == "jaxrl"
                main(small(words))
    return names
