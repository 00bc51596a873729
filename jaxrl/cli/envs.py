"""`jaxrl envs`."""

from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.envs import suites


def run(words: Sequence[str]) -> None:
    parser = Parser("jaxrl envs [TEXT]", "Lists each env's id, back end and family.")
    parser.add_argument(
        "text", nargs="?", default="", metavar="TEXT", help="part of an id or family"
    )
    parser.add_argument("--backend", choices=suites.BACKENDS, help="list only this back end's")
    given = parser.read(words)
    # `find` knows the old Atari ids, and offers the nearest ids for anything else.
    found = suites.search(**given) or [suites.find(given["text"], given.get("backend"))]
    width = max(len(env.id) for env in found)
    for env in found:
        print(f"{env.id:{width}}  {env.backend:9}  {env.family}")
