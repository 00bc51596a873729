"""Conditions under which settings of several modules are used."""

from jaxrl import spaces
from jaxrl.settings import Needs

CONTINUOUS = Needs("continuous actions", lambda s: bool(spaces.boxes(s["spec"].action)))
MEMORY = Needs("a network with a memory", lambda s: s["remembers"])
TEAM = Needs("several players", lambda s: bool(s["spec"].players))
