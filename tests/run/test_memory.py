"""Recurrent agents: what the learner, the runners, a loaded policy and an export compute, beside a naive LSTM."""

from collections import defaultdict

import jax
import numpy as np
import pytest
from ledger import Ledger, assert_exact
from making import collect, experiment, newest, on_ray, prepared, results, saved_rows
from naive_lstm import NaiveEncoder, dense

import headrace
from headrace.actors.policy.inference import Inference, weight_shapes
from headrace.actors.policy.queries import PolicyQueries
from headrace.configs.loading.trials import load_experiments
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core.messages import Sequences, TrainRequest, Weights
from headrace.core.nested import unflatten
from headrace.core.specs import StepType
from headrace.errors import InputError
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.algorithms.r2d2 import rescaled, unrescaled
from headrace.learner.batches import for_device, to_batch
from headrace.learner.dry_run import check_algorithm
from headrace.learner.networks.encoders import Encoder
from headrace.learner.trees import to_arrays
from headrace.policy import Policy
from headrace.run.preparation.check import as_text, describe
from headrace.run.preparation.learner_memory import keys_to_lower
from headrace.run.preparation.preflight import prepare

pytestmark = pytest.mark.slow

LSTM = {"use_lstm": True, "lstm_cell_size": 5, "max_seq_len": 4}
BOTH_INPUTS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
Q_MODEL = LSTM | BOTH_INPUTS | {"fcnet_hiddens": [6]}
GRU = {"custom_model": "flax.linen:GRUCell", "custom_model_config": {"features": 3}}
KEY = np.zeros(2, np.uint32)
CONTINUOUS = {"env_config": {"continuous": True}}


def random_weights(plan, seed=0):
    """Returns small random weights for the policy, as a tree and as the learner would publish them."""
    rng = np.random.default_rng(seed)
    tree = jax.tree.map(
        lambda like: rng.normal(0, 0.2, like.shape).astype("f4"), weight_shapes(plan.settings, plan.specs)
    )
    return tree, Weights(0, np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)]))


def episodes_of(fragments):
    episodes, open_by_stream = [], defaultdict(list)
    for fragment in fragments:
        for record, stream in zip(fragment.records, fragment.envs, strict=True):
            if record["kind"] not in (StepType.STEP, StepType.TRUNCATED, StepType.TERMINATED):
                open_by_stream[stream] = []
                episodes.append(open_by_stream[stream])
            open_by_stream[stream].append(record)
    return episodes


def naive_features(params, episode, actions, stack=1):
    """Returns the encoder's features for each observation of an episode, which it goes through from the start."""
    encoder, features = NaiveEncoder(params), []
    for t, record in enumerate(episode):
        previous = np.append(np.eye(actions)[record["action"]], record["reward"]) * (t > 0)
        features.append(encoder.step([episode[max(0, t - age)]["obs0"] for age in reversed(range(stack))], previous))
    return features


def whole_table(table):
    return table.read(np.arange(table.oldest_id, table.next_id))


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ("ledger:Ledger", {"frame_stack": 2, "n_step": 2, "burn_in_len": 1, "clip_rewards": 0.7}),
        ("ledger:Ledger", {"epsilon": 1.0, "replay_buffer_config": {"replay_burn_in": 5}}),
        ("ledger:vector_ledger", {"env_config": {"mode": "NEXT_STEP"}}),
        ("teams:TeamLedger", {"env_config": {"silent_ends": True}, "burn_in_len": 2}),
        ("gymnax/CartPole-v1", {"burn_in_len": 1, "clip_rewards": 0.5}),
    ],
)
def test_from_stored_states_the_learner_sees_what_a_pass_over_the_whole_episode_does(env, config):
    if env.startswith("gymnax"):
        pytest.importorskip("gymnax")
    ready = prepared("DQN", env, **{"model": Q_MODEL, "num_envs_per_env_runner": 3, "epsilon": 0.5} | config)
    plan, stack = ready.plan, ready.plan.settings.frame_stack
    tree, weights = random_weights(plan)
    fragments, table = collect(ready, [1, 7, 2, 40], weights=weights)
    params = tree["params"]["encoder"]
    expected = defaultdict(list)  # An agent that leaves without a last observation has its previous one twice.
    for episode in episodes_of(fragments):
        features = naive_features(params, episode, plan.specs.action.size, stack)
        for record, each in zip(episode, features, strict=True):
            expected[record["obs0"].tobytes()].append(each)

    block = for_device(whole_table(table), plan.specs)
    assert Sequences(*block.sequences).state.any()

    @jax.jit
    def encoded(block):
        batch, encoder = to_batch(block, plan.specs, stack), Encoder(plan.specs, plan.settings.model)
        return [(obs[0], encoder.apply({"params": params}, obs, False)) for obs in (batch.obs, batch.next_obs)]

    for stacks, actual in jax.device_get(encoded(block)):
        for stack_of_row, features in zip(stacks, actual, strict=True):
            assert any(np.allclose(features, each, atol=1e-4) for each in expected[stack_of_row[-1].tobytes()])


def h(x, epsilon=1e-3):
    return np.sign(x) * (np.sqrt(np.abs(x) + 1) - 1) + epsilon * x


def h_inverse(y, epsilon=1e-3):
    root = (np.sqrt(1 + 4 * epsilon * (np.abs(y) + 1 + epsilon)) - 1) / (2 * epsilon)
    return np.sign(y) * (root**2 - 1)


def test_value_rescaling_is_the_papers_and_keeps_its_digits_in_float32():
    x = np.array([-1e5, -3, -1e-4, 0, 1e-4, 0.5, 80, 1e6])
    np.testing.assert_allclose(rescaled(x.astype("f4"), 1e-3), h(x), rtol=1e-6)
    np.testing.assert_allclose(unrescaled(h(x).astype("f4"), 1e-3), x, rtol=1e-5)


def test_r2d2s_loss_and_priorities_are_those_of_its_paper():
    replay = {"type": "PrioritizedEpisodeReplayBuffer", "replay_burn_in": 2}
    config = {"model": Q_MODEL, "n_step": 2, "gamma": 0.9, "dueling": False, "td_error_loss_fn": "mse"}
    ready = prepared("R2D2", train_batch_size=7 * 6, zero_init_states=False, replay_buffer_config=replay, **config)
    learner = ready.plan.make_learner()
    online, weights = random_weights(ready.plan)
    target, _ = random_weights(ready.plan, seed=1)
    state = learner.state.algorithm._replace(online=online, target=target)
    learner.state = learner.state._replace(algorithm=jax.device_put(state))
    fragments, table = collect(ready, [21], weights=weights)
    block = whole_table(table)._replace(weight=np.linspace(0.2, 1, 7, dtype="f4"))
    result = learner.train(TrainRequest(block, updates=1, env_steps=0))

    errors = []
    for episode in episodes_of(fragments)[:4]:
        inputs = [np.append(np.eye(4)[each["action"]], each["reward"]) * (t > 0) for t, each in enumerate(episode)]
        for start in range(0, len(episode) - 1, 4):
            end, first = min(start + 4, len(episode) - 1), max(0, start - 2)
            acting = NaiveEncoder(online["params"]["encoder"])
            for t in range(first):
                acting.step(episode[t]["obs0"], inputs[t])
            q = []
            for params in (online["params"], target["params"]):  # Both start from the state that the runner had.
                encoder = NaiveEncoder(params["encoder"])
                encoder.cell, encoder.hidden = acting.cell, acting.hidden
                features = {t: encoder.step(episode[t]["obs0"], inputs[t]) for t in range(first, end + 1)}
                q.append({t: dense(params["advantage"]["Dense_0"], each) for t, each in features.items()})
            errors.append([])
            for t in range(start, end):
                later = min(t + 2, end)
                reward = sum(0.9**i * episode[t + 1 + i]["reward"] for i in range(later - t))
                discount = 0.9 ** (later - t) * (episode[later]["kind"] != StepType.TERMINATED)
                y = h(reward + discount * h_inverse(q[1][later][q[0][later].argmax()]))
                errors[-1].append(abs(q[0][t][episode[t + 1]["action"]] - y))
    np.testing.assert_allclose(result.priorities, [0.9 * max(each) + 0.1 * np.mean(each) for each in errors], 1e-4)
    squares = sum(weight * np.square(each).sum() for weight, each in zip(block.weight, errors, strict=True))
    assert result.metrics["loss"] == pytest.approx(squares / 21, rel=1e-4)


def test_no_gradient_flows_through_the_burn_in():
    ready = prepared(model=Q_MODEL, burn_in_len=2, env_config={"lengths": [12]})
    plan = ready.plan
    tree, weights = random_weights(plan)
    block = for_device(whole_table(collect(ready, [12], weights=weights)[1]), plan.specs)

    def total(frames):
        obs = to_batch(block._replace(frames=(frames,)), plan.specs, 1).obs
        return Encoder(plan.specs, plan.settings.model).apply({"params": tree["params"]["encoder"]}, obs, False).sum()

    reached = np.abs(jax.jit(jax.grad(total))(block.frames[0])).sum(axis=(0, 2)) > 0
    assert reached.tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("run", ALGORITHMS)
def test_every_algorithm_takes_memory_or_refuses_it_by_name(run):
    kind = ALGORITHMS[run]
    config = {"model": LSTM | BOTH_INPUTS, "replay_buffer_config": {"worker_side_prioritization": False}}
    if kind.why_no_memory:
        with pytest.raises(InputError, match=f"model.use_lstm: does not work with {run}"):
            load_experiments(experiment(run, **config))
        return
    plan = prepared(run, **config, **(CONTINUOUS if "continuous" in kind.action_kinds else {})).plan
    assert check_algorithm(plan.settings, plan.specs, plan.replay.layout.frames_per_row).specs.memory.state_size == 10


@pytest.mark.parametrize(
    ("run", "config", "message"),
    [
        ("DQN", {"burn_in_len": 4}, r"burn_in_len: is a part of model.max_seq_len \(4\)"),
        ("DQN", {"burn_in_len": 1, "burn_in": 1}, "are both set"),
        ("DQN", {"model": LSTM | {"max_seq_len": 256}}, "model.max_seq_len: gives 256 steps"),
        ("DQN", {"model": LSTM | {"max_seq_len": -1}}, "model.max_seq_len: must be greater than or equal to 1"),
        ("DQN", {"burn_in_len": -1}, "burn_in_len: must be greater than or equal to 0"),
        ("DQN", {"model": LSTM | {"lstm_use_prev_action_reward": 2}}, "lstm_use_prev_action_reward: must be"),
        ("DQN", {"augmentation": "random_shift"}, "augmentation: .* does not work with model.use_lstm"),
        ("DQN", {"demonstrations": {"source": "a.npz"}}, "demonstrations.source: does not work with model.use_lstm"),
        ("DQN", {"hindsight": True}, "hindsight: .* does not work with model.use_lstm"),
        ("APEX", {}, "worker_side_prioritization does not work with model.use_lstm"),
        ("SAC", {"zero_init_states": False}, "zero_init_states: can be false only with model.share_encoder"),
        ("R2D2", {"num_atoms": 5}, "num_atoms: does not work with rescaled values"),
        ("own:Bandit", {}, "act must run exactly one Encoder"),
        ("DQN", {"model": {"custom_model": "networks:Counting"}}, "is a recurrent cell, and so needs model.use_lstm"),
        ("DQN", {"model": LSTM | BOTH_INPUTS | {"custom_model": "networks:Counting"}}, "remove model.lstm_cell_size"),
        ("DQN", {"model": {"use_lstm": True} | BOTH_INPUTS | GRU}, "custom_model: flax.linen:GRUCell has no third"),
        ("SAC", {"q_model_config": GRU}, "custom_model: the policy's recurrent state has 10 values, .* has 3"),
    ],
)
def test_what_does_not_work_with_memory_is_refused(run, config, message):
    trial = experiment(run if run in ALGORITHMS else "DQN", **{"model": LSTM} | config) | {"run": run}
    if run not in ALGORITHMS:
        del trial["config"]["hiddens"]
    with pytest.raises(InputError, match=message):
        headrace.train(trial)


def test_rllibs_two_burn_ins_and_two_batch_sizes_keep_their_meanings():
    def sizes(run, **config):
        (trial,) = load_experiments({"env": "CartPole-v1", "run": run, "config": config})
        settings = trial.settings
        return settings.sequence_length, settings.burn_in, settings.rows_per_batch, settings.zero_init_states

    replay = {"storage_unit": "sequences", "replay_burn_in": 20, "replay_sequence_length": -1}
    replay["replay_sequence_override"] = True
    assert sizes("R2D2", replay_buffer_config=replay, batch_mode="complete_episodes") == (20, 20, 25, True)
    assert sizes("R2D2", burn_in=5, replay_buffer_config={"zero_init_states": False}) == (20, 5, 40, False)
    assert sizes("DQN", model_config={"use_lstm": True, "max_seq_len": 20}, burn_in_len=8) == (12, 8, 32, False)


def test_a_users_own_algorithm_starts_its_sequences_from_zeros_unless_it_extends_a_q_learner():
    def starts_from_zeros(run):
        (trial,) = load_experiments({"env": "CartPole-v1", "run": run, "config": {"model": LSTM}})
        return trial.settings.zero_init_states

    assert [starts_from_zeros(run) for run in ("own:Bandit", "own:TwoPasses", "own:Noting")] == [True, True, False]


def test_a_shortage_of_memory_is_blamed_on_the_lstm_or_the_burn_in():
    assert keys_to_lower(prepared(model=LSTM | {"lstm_cell_size": 10**6}).plan) == ["model.lstm_cell_size"]
    long_burn_in = prepared(model=LSTM, replay_buffer_config={"replay_burn_in": 10**8})
    assert keys_to_lower(long_burn_in.plan) == ["replay_buffer_config.replay_burn_in"]


@pytest.mark.parametrize(
    ("run", "model", "unit"),
    [("DQN", {}, "transitions"), ("DQN", LSTM, "sequences"), ("R2D2", LSTM, "steps of sequences")],
)
def test_check_names_what_the_replay_ratio_counts(run, model, unit):
    (trial,) = load_experiments(experiment(run, model=model))
    assert f"replay ratio   2 {unit} trained per env step" in as_text(describe(trial, with_env=False))


def params_of(arrays, prefix):
    return unflatten({name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}, "/")


def test_a_loaded_policy_and_its_export_carry_the_state_through_an_episode():
    onnxruntime = pytest.importorskip("onnxruntime")
    run = headrace.train(experiment(model=Q_MODEL, dueling=False, clip_rewards=0.7, steps=100)).path
    policy = headrace.load_policy(run)
    params = params_of(policy.get_weights(), "params/")
    headrace.export(run, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    env = Ledger({"lengths": [6]})
    for _ in range(2):
        obs, reward, previous, state = env.reset()[0], 0.0, np.zeros(5), np.zeros((1, 14), "f4")
        policy.reset()
        encoder = NaiveEncoder(params["encoder"])
        for t in range(6):
            expected = dense(params["advantage"]["Dense_0"], encoder.step(obs, previous))
            np.testing.assert_allclose(policy.q_values(obs, prev_reward=reward), expected, atol=1e-4)
            if t:
                with pytest.raises(InputError, match="needs the last reward"):
                    policy.act(obs)
            else:
                assert policy.act_batch([obs]) == [expected.argmax()]
            action = policy.act(obs, prev_reward=reward)
            np.testing.assert_allclose(policy.q_values(obs), expected, atol=1e-4)
            inputs = {"obs": obs[None], "state_in": state, "prev_reward": np.float32([reward])}
            exported, state = session.run(["action", "state_out"], inputs)
            assert action == exported[0] == expected.argmax()
            np.testing.assert_allclose(state[0], [*encoder.cell, *encoder.hidden, *np.eye(4)[action]], atol=1e-4)
            obs, reward, *_ = env.step(action)
            previous = np.append(np.eye(4)[action], min(reward, 0.7))


def test_an_actor_and_its_critics_each_remember_the_actions_that_were_really_taken():
    pytest.importorskip("onnxruntime")
    config = experiment("TD3", model=LSTM | {"lstm_use_prev_action": True}, twin_q=False, steps=100, **CONTINUOUS)
    config["config"] |= {"actor_hiddens": [], "critic_hiddens": []}
    run = headrace.train(config).path
    assert "state_in[FLOAT, batchx11]" in headrace.export(run, "policy.onnx")
    policy = headrace.load_policy(run)
    actor = params_of(policy.get_weights(), "actor/params/")
    critics = params_of(newest(run).files.read_arrays("learner.safetensors"), "algorithm/critics/params/")
    encoders = [NaiveEncoder(params["encoder"]) for params in (actor, critics)]
    rng, taken = np.random.default_rng(0), None
    for _ in range(5):
        obs = rng.normal(size=4)
        for_actor, for_critic = (encoder.step(obs, [(taken[0] - 400) / 100 if taken else 0]) for encoder in encoders)
        action = policy.act(obs, prev_action=taken)
        assert action == pytest.approx(400 + 100 * np.tanh(dense(actor["head"]["Dense_0"], for_actor)), abs=1e-2)
        q = dense(critics["head0"]["Dense_0"], np.append(for_critic, 0.5))
        assert policy.q_values(obs, [450]) == pytest.approx(q[0], abs=1e-4)
        taken = [rng.uniform(300, 500)]


def test_a_users_own_cell_is_carried_stored_and_loaded():
    model = {"use_lstm": True, "max_seq_len": 3, "lstm_use_prev_reward": True, "custom_model": "networks:Counting"}
    run = headrace.train(experiment(model=model, steps=100, env_config={"lengths": [12]})).path
    states = newest(run).shards()[0].row_index.states
    assert states[:, 0].tolist() == ([0, 3, 6, 9] * 9)[:33]
    assert headrace.load_policy(run).act(np.zeros(4)) in range(4)
    with pytest.raises(InputError, match="trust_code=False"):
        headrace.load_policy(run, trust_code=False)


def test_an_export_remembers_a_whole_numbered_action_as_the_env_took_it():
    onnxruntime = pytest.importorskip("onnxruntime")
    from headrace.tools.onnx_policy import checked_model

    plan = prepared("TD3", "own:WholeNumbered", model=LSTM | {"lstm_use_prev_action": True}).plan
    inference = Inference(plan.settings, plan.specs)
    inference.load_vector(random_weights(plan)[1].vector)
    session = onnxruntime.InferenceSession(checked_model(inference, plan.specs, plan.settings).SerializeToString())
    obs = np.random.default_rng(0).normal(0, 5, (20, 4))
    action, state = session.run(["action", "state_out"], {"obs": obs, "state_in": np.zeros((20, 11), "f4")})
    assert len(np.unique(action)) > 1
    np.testing.assert_allclose(state[:, -1:], (action - 301.5) / 1.5, atol=1e-6)


def test_a_policy_acts_even_if_its_critics_state_cannot_be_carried():
    (trial,) = load_experiments(experiment("TD3", model=LSTM, **CONTINUOUS) | {"run": "own:TwoPasses"})
    plan = prepare(trial).plan
    algorithm = build_algorithm(plan.settings, plan.specs)
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), jax.eval_shape(algorithm.init, KEY))
    queries = PolicyQueries(plan.settings, plan.specs)
    queries.load(to_arrays(algorithm.weights(state)), None, lambda: to_arrays({"algorithm": state}))
    policy = Policy(queries)
    assert policy.act(np.zeros(4)) == 400
    with pytest.raises(InputError, match=r"gives no Q-values: .* action_values must run exactly one Encoder"):
        policy.q_values(np.zeros(4), [400])


@pytest.mark.usefixtures("shared_ray")
def test_sequences_go_through_ray_shards_and_priorities_and_resume_in_one_process():
    config = {"model": Q_MODEL, "burn_in_len": 1, "evaluation_interval": 2, "evaluation_duration": 3}
    run = headrace.train(on_ray(envs=2, optimizer={"num_replay_buffer_shards": 2}, **config), "run").path
    assert results(run)[-1]["learners"]["num_updates_lifetime"] > 50
    assert results(run)[-1]["evaluation"]["env_runners"]["episode_len_mean"] > 0
    before = np.concatenate([shard.row_index.states for shard in newest(run).shards()])
    headrace.train(experiment(steps=500, **config), "run", resume=True)
    after = newest(run).shards()[0].row_index.states
    assert sorted(after[: len(before)].tolist()) == sorted(before.tolist())
    rows = saved_rows(run)
    assert 490 <= len(rows.reward) <= 500
    assert_exact(rows)
    with pytest.raises(InputError, match="burn_in_len: is 2, but"):
        headrace.train(experiment(steps=600, **config | {"burn_in_len": 2}), "run", resume=True)


@pytest.mark.long
@pytest.mark.parametrize("run", ["DQN", "SAC"])
def test_a_recipe_learns_to_answer_a_cue_that_is_gone(run):
    config = {"env": "small_tasks:Cue", "run": run, "recipe": "auto", "seed": 0, "model": {"use_lstm": True}}
    result = headrace.train(config | {"stop": {"timesteps_total": 30_000}})
    assert result.metrics["evaluation"]["env_runners"]["episode_return_mean"] > 0.9
