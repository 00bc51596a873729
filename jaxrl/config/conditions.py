"""Conditions under which settings of several modules are used."""

from jaxrl import spaces
from jaxrl.config.fields import Condition

CONTINUOUS = Condition("continuous actions", lambda s: bool(spaces.boxes(s["spec"].action)))
MEMORY = Condition("a network with a memory", lambda s: s["remembers"])
TEAM = Condition("several players", lambda s: bool(s["spec"].players))
