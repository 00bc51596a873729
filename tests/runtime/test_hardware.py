import os
from pathlib import Path

import jax
import pytest

from jaxrl import UsageError
from jaxrl.runtime import hardware, jax_internals
from tests.support import python


def warnings_of(deterministic):
    said = []
    hardware.prepare(deterministic, said.append)
    return said


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
def test_the_deterministic_flag_is_set_before_jax_starts_and_keeps_other_flags(deterministic):
    code = f"""
import os, jaxrl.cli.train
from jaxrl.runtime import hardware
hardware.prepare({deterministic})
print(os.environ["XLA_FLAGS"])
"""
    printed = python("-c", code, env=os.environ | {"XLA_FLAGS": "--xla_cpu_ftz=true"})
    assert printed.split() == [
        "--xla_cpu_ftz=true",
        f"--xla_gpu_deterministic_ops={str(deterministic).lower()}",
    ]


def test_a_gpu_that_started_without_the_flag_gets_a_warning(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setenv("XLA_FLAGS", "")
    (warning,) = warnings_of(deterministic=True)
    assert "XLA_FLAGS=--xla_gpu_deterministic_ops=true before Python starts" in warning
    assert warnings_of(deterministic=False) == []
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert warnings_of(deterministic=True) == []


def test_a_gpu_that_jax_cannot_see_gets_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(hardware, "_NVIDIA_SIGNS", [tmp_path / "nvidiactl"])
    assert warnings_of(deterministic=True) == []
    (tmp_path / "nvidiactl").touch()
    (warning,) = warnings_of(deterministic=True)
    assert "NVIDIA GPU that JAX cannot see" in warning


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize(
    ("own", "added"),
    [
        ('--xla_dump_to="a  b"', " --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", ""),
    ],
)
def test_the_users_flags_stand(own, added, in_a_file, monkeypatch):
    jax.devices()
    Path("flags.txt").write_text(f"{own}\n")
    monkeypatch.setenv("XLA_FLAGS", "flags.txt" if in_a_file else own)
    monkeypatch.setattr(jax_internals, "has_started", lambda: False)
    warnings_of(deterministic=True)
    assert os.environ["XLA_FLAGS"] == own + added


def test_a_file_of_flags_that_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "absent.txt")
    with pytest.raises(UsageError, match=r"XLA_FLAGS = 'absent\.txt' is neither"):
        warnings_of(deterministic=True)
