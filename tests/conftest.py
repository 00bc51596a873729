import gc
import os

import pytest
from hypothesis import settings

from tests import xla_flags

# Before JAX starts. Tolerances are the CPU's, and JAX_PLATFORMS=cuda asks for a GPU all the same.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", xla_flags.QUICK)

from tests import probes

gc.set_threshold(100_000)  # tracing makes so many objects that the default costs 5% of the time
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_compilation_cache(tmp_path_factory):
    """Tests share compiled programs with each other, and leave the user's cache alone."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["gymnax", "envpool", "gymnasium"])
def backend(request, monkeypatch):
    """Each back end, with the env `probes.ID` in it."""
    probes.install(monkeypatch)
    return request.param
