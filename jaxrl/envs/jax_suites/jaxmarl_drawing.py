"""Draws JaxMARL's envs, each family of which has its own way."""

import contextlib
import functools
import io
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxmarl import environments as marl
from jaxmarl.environments.mpe import MPEVisualizer
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer
from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


def draw(env: Any, game: Any) -> np.ndarray | None:
    """Returns an RGB picture of an env's own state, or None if the env cannot be drawn."""
    if isinstance(env, EnemySMAX):
        return draw(env._env, game.state)
    if isinstance(env, marl.InTheGrid | marl.InTheGrid_2p | marl.InTheMatrix):
        return np.asarray(env.render(game))[..., :3]
    if isinstance(env, marl.OvercookedV2):
        return np.asarray(_kitchen_visualizer()._render_state(game, env.agent_view_size))
    if isinstance(env, marl.Overcooked):
        border = env.agent_view_size - 1  # The map is padded with walls.
        inner = slice(border, -border)
        return OvercookedVisualizer._render_grid(
            np.asarray(game.maze_map[inner, inner]),
            agent_dir_idx=game.agent_dir_idx,
            agent_inv=game.agent_inv,
        )
    if isinstance(env, marl.SimpleMPE):
        with contextlib.redirect_stdout(io.StringIO()):
            figure = MPEVisualizer(env, [game]).fig
        plt.close(figure)
        return _pixels(figure)
    figure = Figure(figsize=(5, 5))
    if isinstance(env, marl.SMAX):
        actions = dict(zip(env.agents, game.prev_attack_actions, strict=True))
        env.init_render(figure.subplots(), (None, game, actions), 0, int(game.step))
    elif isinstance(env, marl.JaxNav):
        env.init_render(figure.subplots(), game, lidar=False)
    else:
        return None
    return _pixels(figure)


@functools.cache
def _kitchen_visualizer() -> Any:
    return OvercookedV2Visualizer()  # Each instance compiles its own program.


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
