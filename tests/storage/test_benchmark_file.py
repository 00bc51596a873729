"""`benchmark.json`."""

import json
import shutil
from pathlib import Path

import pytest

from jaxrl.errors import UsageError
from jaxrl.storage import benchmark_file

SAMPLE = Path(__file__).parent / "samples" / "benchmark-1.json"
RUN = {"algo": "ppo", "env": "Pong-v5", "seeds": [0], "steps": 9, "folder": "ppo/Pong-v5"}


def read(text):
    Path("benchmark.json").write_text(text)
    return benchmark_file.read(Path())


def listing(version=1, **changes):
    return json.dumps({"format_version": version, "runs": [RUN | changes]})


def test_the_stored_sample_is_read_and_written_as_it_is():
    shutil.copy(SAMPLE, "benchmark.json")
    wide, pqn = entries = benchmark_file.read(Path())
    assert (wide.algo, wide.seeds, wide.settings["hidden"]) == ("wide", [0, 1, 2], [256, 256])
    assert (pqn.env, pqn.steps, pqn.folder) == ("ALE/Pong-v5", 10**6, "pqn/ALE-Pong-v5/seed-7")
    Path("copy").mkdir()
    benchmark_file.write(Path("copy"), entries)
    assert Path("copy/benchmark.json").read_text() == SAMPLE.read_text()


def test_a_list_that_a_user_wrote_needs_no_settings_and_may_have_other_keys():
    assert read(listing(note="by hand")) == [benchmark_file.Entry(**RUN)]


@pytest.mark.parametrize(
    "text",
    [
        *(listing(folder=x) for x in ("../run", "/tmp/run", "a\\..\\..\\run", "", 3)),
        *(listing()[:-9], "[]", listing(seeds="0:2"), listing(steps="1M"), listing(algo=None)),
        '{"format_version": 1, "runs": [{"algo": "ppo"}]}',
    ],
)
def test_a_damaged_list_or_a_folder_outside_is_refused(text):
    with pytest.raises(UsageError, match=r"benchmark\.json is damaged"):
        read(text)


def test_a_newer_version_is_refused():
    with pytest.raises(UsageError, match="Upgrade"):
        read(listing(version=2))
