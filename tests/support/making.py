"""Makes small configs, and reads the files that a run leaves."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import headrace
from headrace.buffer.replay_buffer import stack_on_host
from headrace.buffer.reshard import reshard
from headrace.buffer.snapshot import load_shard, save_shard
from headrace.buffer.table import Table
from headrace.checkpoint.store import read_from
from headrace.configs.loading.trials import load_experiments
from headrace.configs.schema.algorithms.ddpg import DDPGSettings
from headrace.configs.schema.algorithms.registry import ALGORITHMS
from headrace.configs.schema.algorithms.sac import SACSettings
from headrace.configs.schema.offline import OfflineKeys
from headrace.core.checked_files import CheckedFiles
from headrace.core.messages import Block, RolloutRequest, TrainRequest
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.run.pipeline.plan import make_plan

DISCRETE = Specs((LeafSpec((), (3,), "float32"),), ActionSpec((), "int64", (4,), (0,)))
CONTINUOUS = Specs(DISCRETE.leaves, ActionSpec((2,), "float32", low=(-1, 300), high=(1, 500)))
DETERMINISTIC = tuple(run for run, settings in ALGORITHMS.items() if issubclass(settings, DDPGSettings))
SOFT = tuple(run for run, settings in ALGORITHMS.items() if issubclass(settings, SACSettings))
ONLINE = tuple(run for run, settings in ALGORITHMS.items() if not issubclass(settings, OfflineKeys))
TINY_NETWORK = {"fcnet_hiddens": [8]}


def tiny_networks(run):
    if run in SOFT:
        return {"q_model_config": TINY_NETWORK, "policy_model_config": TINY_NETWORK}
    if run in DETERMINISTIC:
        return {"actor_hiddens": [8], "critic_hiddens": [8]}
    if run == "R2D2":
        return {"model": TINY_NETWORK | {"lstm_cell_size": 8}, "hiddens": []}
    if "hiddens" in ALGORITHMS[run].model_fields:
        return {"model": TINY_NETWORK, "hiddens": []}
    return {"model": TINY_NETWORK}


def experiment(run="DQN", env="ledger:Ledger", steps=400, **config):
    """Returns a config that trains in moments."""
    defaults = {
        "seed": 0,
        "num_env_runners": 0,
        "train_batch_size": 8,
        "training_intensity": 2,
        "num_steps_sampled_before_learning_starts": 50,
        "min_sample_timesteps_per_iteration": 200,
        "min_time_s_per_iteration": 0,
        "replay_buffer_config": {"capacity": 20_000},
        **tiny_networks(run),
        **({} if run in ONLINE else {"input": "logged.npz" if run == "BC" else "sampler"}),
    }
    return {"env": env, "run": run, "stop": {"num_env_steps_sampled_lifetime": steps}, "config": defaults | config}


def plan_for(run="DQN", specs=None, **config):
    (loaded,) = load_experiments(experiment(run, **config))
    return make_plan(
        loaded.settings, specs or (CONTINUOUS if run in (*SOFT, *DETERMINISTIC) else DISCRETE), loaded.stop
    )


def prepared(*args, **config):
    from headrace.run.preparation.preflight import prepare

    return prepare(load_experiments(experiment(*args, **config))[0])


def random_request(plan, updates, seed=0, env_steps=0):
    rng, size, action = np.random.default_rng(seed), updates * plan.replay.batch_size, plan.specs.action
    chosen = rng.integers(action.size, size=size) if action.discrete else rng.uniform(-1, 1, (size, action.size))
    block = Block(
        frames=(rng.normal(size=(size, 2, 3)).astype(np.float32),),
        shift=np.ones(size, np.uint8),
        action=action.to_env(chosen).astype(action.stored_dtype),
        reward=rng.normal(0, 2, size).astype(np.float32),
        discount=rng.choice([0, 0.9, 0.81], size).astype(np.float32),
        weight=rng.uniform(0.2, 1, size).astype(np.float32),
        id=np.arange(size),
    )
    return TrainRequest(block, updates, env_steps)


def all_rows(table):
    return stack_on_host(table.read(np.arange(table.oldest_id, table.next_id)), table.layout)


def reloaded(tables, layouts=None, folder="saved"):
    """Saves the tables and returns them loaded again, into other layouts if some are given."""
    files = CheckedFiles(Path(folder))
    entries = [save_shard(table.contents(), index, files, None) for index, table in enumerate(tables)]
    saved = [load_shard(entry, files, tables[0].layout.specs) for entry in json.loads(json.dumps(entries))]
    loaded = [Table(layout, streams=4) for layout in layouts or [table.layout for table in tables]]
    for table, (chunks, index) in zip(loaded, reshard(saved, [table.layout for table in loaded]), strict=True):
        for number, chunk in chunks:
            table.restore_chunk(number, chunk)
        table.restore_index(index)
    return loaded


def saved_rows(run):
    return all_rows(headrace.load_replay(run)._table)


def newest(run):
    return read_from(run, lambda checkpoint: checkpoint)


def results(run):
    return [json.loads(line) for line in Path(run, "result.json").read_text().splitlines()]


def write_config(config, name="config.json"):
    Path(name).write_text(json.dumps({"test": config}, indent=1))
    return name


def command(*args):
    return [sys.executable, "-m", "headrace", *map(str, args)]


def cli(*args, **options):
    return subprocess.run(command(*args), capture_output=True, text=True, timeout=200, **options)


def collect(ready, lengths, index=0, incarnation=0, weights=None, env_steps=0):
    """Returns fragments of these lengths from one runner, and a table that holds them."""
    runner = ready.plan.make_runner(ready.env_factory, index, incarnation)
    table = Table(
        ready.plan.replay.layout, ready.plan.settings.num_envs_per_env_runner * ready.plan.specs.streams_per_env
    )
    fragments = [runner.collect(RolloutRequest(length, env_steps, weights)) for length in lengths]
    runner.close()
    for fragment in fragments:
        table.insert(fragment.records, fragment.envs, fragment.priorities, states=fragment.states)
    return fragments, table


def on_ray(*args, runners=2, envs=4, **config):
    return experiment(*args, num_env_runners=runners, num_envs_per_env_runner=envs, **config)
