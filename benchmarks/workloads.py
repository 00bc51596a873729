"""The work that `make bench` gives to jaxrl and to its peers, in jaxrl's names for the settings."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SB3 = "Stable-Baselines3"
SBX = "SBX"
REJAX = "rejax"
CONTRIB = "sb3-contrib"
ALONE = "envs alone"
STEPWISE = "jaxrl's stepwise loop"
ONE_DEVICE = "jaxrl on one device"
# jaxrl, and the other ways to run it with which a row may compare it.
OURS: dict[str, dict[str, Any]] = {
    "jaxrl": {},
    STEPWISE: {"env_loop": "stepwise"},
    ONE_DEVICE: {"devices": 1},
}

# XLA leaves loops and convolutions out of graphs unless it is given these.
GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE,CONVOLUTION"
    ),
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
    "xla_gpu_graph_min_graph_size": 1,
}

# These are the settings that every peer has too. The presets' extras are turned off.
PLAIN = {
    "rollout_length": 128,
    "epochs": 4,
    "minibatches": 4,
    "hidden": [64, 64],
    "activation": "tanh",
    "lr": 3e-4,
    "lr_schedule": "constant",
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip": 0.2,
    "clip_schedule": "constant",
    "entropy_coef": 0.01,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "normalize_obs": False,
    "normalize_reward": False,
    "normalize_value": False,
}
ON_DEVICE = {**PLAIN, "backend": "gymnax", "value_clip": 0.2}  # rejax always clips values.
CARTPOLE = {**ON_DEVICE, "env": "CartPole-v1"}
PONG = {**PLAIN, "env": "Pong-v5", "num_envs": 64, "episodic_life": True}
NATURE = {"encoder": "nature", "hidden": [512], "activation": "relu"}
LINEAR = {"encoder": "mlp", "pixel_stride": 8, "hidden": [], "epochs": 1}
CHEETAH = {**PLAIN, "env": "HalfCheetah-v4", "num_envs": 64, "rollout_length": 32}
CHEETAH |= {"epochs": 10, "minibatches": 32, "log_std_init": 0.0}
# With one gradient step for each rollout, nearly all the time goes into the rollout.
ONE_STEP = {name: x for name, x in PLAIN.items() if not name.startswith("clip")}
ONE_STEP |= {"backend": "envpool", "num_envs": 64, "epochs": 1, "minibatches": 1}
ONE_STEP |= {"env_loop": "compiled"}
# With workers, the peer gets SubprocVecEnv. RecurrentPPO is faster without.
LANDER = {**PLAIN, "env": "LunarLander-v3", "backend": "gymnasium", "num_envs": 8, "workers": 2}
SIMULATOR = {**PLAIN, "env": f"{Path(__file__).parent}/simulator.py:Simulator"}
SIMULATOR |= {"backend": "gymnasium", "num_envs": 16, "workers": 16}
# RecurrentPPO's own network: an LSTM and then two layers, for the actor and for the critic.
LSTM = {"core": "lstm", "core_size": 256, "hidden": [], "shared_trunk": False, "workers": 0}
LSTM |= {"actor_hidden": [64, 64], "critic_hidden": [64, 64], "sequence_length": 128}

# The other algorithms have the peers' default settings, and all trainers step envpool's envs.
HOST = {"env": "CartPole-v1", "backend": "envpool", "num_envs": 8, "gamma": 0.99}
HOST |= {"hidden": [64, 64], "normalize_obs": False}
A2C = HOST | {"algo": "a2c", "rollout_length": 5, "optimizer": "rmsprop", "lr": 7e-4}
A2C |= {"lr_schedule": "constant", "gae_lambda": 1.0, "entropy_coef": 0.0, "value_coef": 0.5}
A2C |= {"max_grad_norm": 0.5, "normalize_value": False, "normalize_advantage": False}
TRPO = HOST | {"algo": "trpo", "rollout_length": 256, "minibatch_size": 128, "gae_lambda": 0.95}
TRPO |= {"max_kl": 0.01, "cg_iters": 15, "cg_damping": 0.1, "vf_iters": 10, "vf_lr": 1e-3}
TRPO |= {"normalize_value": False}
REPLAY = {"rollout_length": 8, "buffer_size": 100_000, "learning_starts": 0, "n_step": 1}
REPLAY |= {"activation": "relu", "lr_schedule": "constant"}
DQN = HOST | REPLAY | {"algo": "dqn", "lr": 1e-4, "batch_size": 32, "train_freq": 4}
DQN |= {"target_period": 10_000, "double": False, "dueling": False, "max_grad_norm": 10}
DQN |= {"epsilon_schedule": "linear:0.05@10%"}
SAC = HOST | REPLAY | {"algo": "sac", "env": "HalfCheetah-v4", "num_envs": 4, "lr": 3e-4}
SAC |= {"hidden": [256, 256], "batch_size": 256, "train_freq": 1, "tau": 0.005, "temperature": 1}
PENDULUM = {"env": "Pendulum-v1", "backend": "envpool"}
GYMNAX = {"backend": "gymnax"}
PQN = GYMNAX | {"algo": "pqn", "env": "Acrobot-v1", "num_envs": 32, "rollout_length": 64}
PQN |= {"epochs": 4, "minibatches": 16, "hidden": [256, 256], "lr": 1e-3, "gamma": 0.99}
PQN |= {"gae_lambda": 0.9, "max_grad_norm": 10, "normalize_obs": True}

# jaxrl's preset. Stable-Baselines3 solves the env sooner with it than with the RL Zoo's settings.
SOLVING = {**PLAIN, "env": "CartPole-v1", "num_envs": 8, "rollout_length": 64, "epochs": 10}
SOLVING |= {"lr": 1e-3, "lr_schedule": "linear", "clip_schedule": "linear", "entropy_coef": 0.0}
SOLVED = 475
SOLVING_STEPS = {"jaxrl": 16_384, SB3: 40_960}  # `bench.py --find-budgets` finds these.
BUDGETS = [2048 * n for n in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48)]


@dataclass(frozen=True)
class Workload:
    """One comparison between jaxrl and its peers.

    Attributes:
        title: Its name in the tables.
        settings: The settings that every trainer gets.
        iterations: How long each trainer runs, which is some seconds of work. jaxrl comes first.
        layers: The multiply-adds of each layer, and whether its input needs a gradient.
        must: The least ratio of jaxrl's rate to the fastest rival's that the report accepts.
        goal: The ratio to aim for.
        once: The trainers that are too far behind to be worth a repeat.
        call: What to time in place of training: "act" on single observations, or "evaluate".
        has_ceiling: Whether the envs' rate without a trainer, in one process, limits this rate.
    """

    title: str
    settings: dict[str, Any]
    iterations: dict[str, int]
    layers: list[tuple[int, bool]]
    must: float
    goal: float
    once: tuple[str, ...] = ()
    call: str | None = None
    has_ceiling: bool = True


def _mlps(inputs: int, actions: int) -> list[tuple[int, bool]]:
    return [(2 * inputs * 64, False), (2 * 64 * 64, True), (64 * (actions + 1), True)]


def _calling(call: str, title: str, settings: dict[str, Any], must: float, goal: float) -> Workload:
    settings = PLAIN | settings | {"num_envs": 2 if call == "act" else 32}
    trainers = {"jaxrl": 1, SB3: 1}
    return Workload(title, settings, trainers, [], must, goal, call=call, has_ceiling=False)


def workloads(platform: str) -> dict[str, Workload]:
    on_cpu = platform == "cpu"
    nature = [(20 * 20 * 32 * 256, False), (9 * 9 * 64 * 512, True), (7 * 7 * 64 * 576, True)]
    linear = {name: x for name, x in (PONG | LINEAR).items() if name != "activation"}
    return {
        "pong": Workload(
            "PPO, Pong, 64 envs, Nature CNN",
            PONG | NATURE,
            # On a CPU, SBX runs this network at a third of Stable-Baselines3's rate.
            {"jaxrl": 2, SB3: 2} if on_cpu else {"jaxrl": 10, SB3: 2, SBX: 2},
            [*nature, (3136 * 512, True), (512 * 7, True)],
            1.5,
            2.5,
        ),
        "pong-linear": Workload(
            "PPO, Pong, linear policy",
            linear,
            dict.fromkeys(("jaxrl", ALONE), 3 if on_cpu else 10),
            [(4 * 11 * 11 * 7, False)],
            0.85,
            0.95,
        ),
        "halfcheetah": Workload(
            "PPO, HalfCheetah, 64 envs",
            CHEETAH,
            {"jaxrl": 16, SB3: 3, SBX: 5},
            _mlps(17, 6),
            4.5,
            6,
            once=(SB3,),
        ),
        "loops-classic": Workload(
            "envpool's CartPole, 64 envs, one gradient step",
            ONE_STEP | {"env": "CartPole-v1"},
            {"jaxrl": 40, STEPWISE: 20},
            [],
            1.5,
            2.5,
        ),
        "loops-mujoco": Workload(
            "HalfCheetah, 64 envs, one gradient step",
            ONE_STEP | {"env": "HalfCheetah-v4"},
            {"jaxrl": 8, STEPWISE: 8},
            [],
            1.1,
            1.3,
        ),
        "lunarlander": Workload(
            "PPO, Gymnasium's LunarLander, 8 envs",
            LANDER,
            {"jaxrl": 40, SB3: 12},
            _mlps(8, 4),
            2,
            3,
        ),
        "lunarlander-lstm": Workload(
            "PPO with an LSTM, LunarLander",
            LANDER | LSTM,
            {"jaxrl": 12, CONTRIB: 4},
            [(2 * 8 * 1024, False), (2 * 256 * 1024, True), (2 * 256 * 64, True), *_mlps(8, 4)[1:]],
            3,
            5,
        ),
        "uneven": Workload(
            "PPO, a slow simulator with uneven steps, 16 workers",
            SIMULATOR,
            {"jaxrl": 12, SB3: 4},
            [],
            3,
            4,
            has_ceiling=False,
        ),
        "cartpole": Workload(
            "PPO, gymnax's CartPole, 64 envs",
            CARTPOLE | {"num_envs": 64},
            {"jaxrl": 256, REJAX: 128, SB3: 4, SBX: 4},
            _mlps(4, 2),
            1.25,
            2,
            once=(SB3, SBX),
        ),
        "acrobot": Workload(
            "PPO, gymnax's Acrobot, 96 envs",
            ON_DEVICE | {"env": "Acrobot-v1", "num_envs": 96},
            {"jaxrl": 192, REJAX: 96},
            _mlps(6, 3),
            1.8,
            3,
        ),
        "minatar": Workload(
            "PPO, Breakout-MinAtar, 64 envs",
            ON_DEVICE | {"env": "Breakout-MinAtar", "num_envs": 64},
            {"jaxrl": 48, REJAX: 24},
            _mlps(400, 3),
            1.25,
            2,
        ),
        "cartpole-seeds": Workload(
            "PPO, gymnax's CartPole, 64 seeds of 4 envs",
            CARTPOLE | {"num_envs": 4, "seeds": list(range(64))},
            {"jaxrl": 32, REJAX: 16},
            _mlps(4, 2),
            1.25,
            2,
        ),
        "cartpole-small": Workload(
            "PPO, gymnax's CartPole, 4 envs",
            CARTPOLE | {"num_envs": 4},
            {"jaxrl": 1600, REJAX: 800},
            _mlps(4, 2),
            1,
            1.5,
        ),
        "devices": Workload(
            "PPO, CartPole's preset, 2 devices",
            GYMNAX | {"env": "CartPole-v1", "num_envs": 8, "rollout_length": 64, "devices": 2},
            {"jaxrl": 600, ONE_DEVICE: 1000},
            [],
            0.5,
            1.5,
            has_ceiling=False,
        ),
        "a2c": Workload("A2C, CartPole", A2C, {"jaxrl": 2400, SB3: 500}, [], 3, 6),
        "a2c-gymnax": Workload(
            "A2C, CartPole, ours on gymnax",
            A2C | GYMNAX,
            {"jaxrl": 20_000, SB3: 500},
            [],
            3,
            5,
            (SB3,),
        ),
        "trpo": Workload("TRPO, CartPole", TRPO, {"jaxrl": 40, CONTRIB: 10}, [], 3, 5),
        "trpo-gymnax": Workload(
            "TRPO, CartPole, ours on gymnax",
            TRPO | GYMNAX,
            {"jaxrl": 150, CONTRIB: 10},
            [],
            3,
            5,
            (CONTRIB,),
        ),
        "dqn": Workload("DQN, CartPole", DQN, {"jaxrl": 700, SB3: 150}, [], 3, 5),
        "pqn": Workload("PQN, Acrobot, 256 x 256", PQN, {"jaxrl": 160, REJAX: 80}, [], 1.25, 2),
        "sac": Workload("SAC, HalfCheetah", SAC, {"jaxrl": 32, SBX: 32}, [], 1.5, 2.5),
        "act": _calling(
            "act", "`policy.act`, one observation of CartPole", {"env": "CartPole-v1"}, 2.5, 5
        ),
        "act-pong": _calling("act", "`policy.act`, one observation of Pong", PONG | NATURE, 1, 2),
        "evaluate": _calling("evaluate", "`evaluate`, 1,024 episodes of Pendulum", PENDULUM, 1, 2),
    }


def missing_extra(backend: str) -> str | None:
    """Says how to install a JAX env suite, or returns None if it is installed."""
    if find_spec({"playground": "mujoco_playground"}.get(backend, backend)):
        return None
    return f"{backend} is not installed. Install it with: pip install -e '.[{backend}]'"


def flops_per_step(workload: Workload) -> int:
    """Counts the operations in matrix products for each env step, or 0 if no layers are listed.

    There is one forward pass to act, and in each epoch one forward and one or two backward.
    """
    epochs = workload.settings.get("epochs", 0)
    return sum(2 * size * (1 + epochs * (2 + learnt)) for size, learnt in workload.layers)
