"""Installs suites for the length of one test."""

import sys
import tempfile
from pathlib import Path

from jaxrl.envs import registry


def isolate_suites(monkeypatch, *modules):
    """Starts with no registered suites, and forgets them and these modules after the test."""
    monkeypatch.setattr(registry, "_registered", {})
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]


def install_suites(monkeypatch, entry_points, package="outside"):
    """Puts the metadata that pip would write for these entry points on the path."""
    site = Path(tempfile.mkdtemp(dir=Path.cwd()))
    metadata = site / f"{package}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = "".join(f"{name} = {target}\n" for name, target in entry_points.items())
    (metadata / "entry_points.txt").write_text(f"[jaxrl.suites]\n{lines}")
    monkeypatch.syspath_prepend(site)
