"""Conditions under which the settings of several modules are used."""

from jaxrl import spaces
from jaxrl.config.fields import Condition

CONTINUOUS = Condition("continuous actions", lambda s: bool(spaces.boxes(s["spec"].action)))
RECURRENT = Condition("a recurrent network", lambda s: s["is_recurrent"])
TEAM = Condition("several players", lambda s: bool(s["spec"].players))
