from tests.support import python


def test_gymnax_loads_without_its_drawing_libraries_and_can_still_draw():
    code = """
import sys, jax, jaxrl.envs.gymnax, gymnax
assert not [name for name in sys.modules if name.startswith(("matplotlib", "seaborn"))]
env, params = gymnax.make("Pong-misc")
image = env.render(env.reset(jax.random.key(0), params)[1], params)
import matplotlib.figure, matplotlib.pyplot
print(isinstance(image.figure, matplotlib.figure.Figure), len(matplotlib.pyplot.get_fignums()))
"""
    assert python("-c", code).split() == ["True", "1"]
