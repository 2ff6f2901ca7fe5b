import heapq
import itertools
from collections import namedtuple
from fractions import Fraction
from statistics import median

import pytest

from headrace.buffer.limiter import RateLimiter, RateLimiterConfig

Delivery = namedtuple("Delivery", "steps trained lag runner fragment_steps time publications")


def simulate(config, step_s, update_s, prefetch=2, large_weights=False, round_trip_s=0.0):
    """Runners and a learner on a simulated clock. Returns the limiter, and a `Delivery` for each fragment.

    A runner hears of its request `round_trip_s` after it has sent a fragment, and makes its steps ahead meanwhile.
    """
    limiter, events, order, history = RateLimiter(config), [], itertools.count(), []
    limiter.has_large_weights = large_weights
    published = []
    ahead = {}  # for each runner: how many vector steps, and with which weights
    now = learner_free_at = 0.0
    blocks = 0
    while True:
        for runner in set(range(config.runners)) - set(limiter.steps_requested):
            count = limiter.request_steps(runner)
            if count or (limiter.steps_left() <= 0 and limiter.recall_steps_ahead(runner)):
                version = published[-1] if published else 0
                made_ahead, oldest_version = ahead.pop(runner, (0, version))
                if count and (allowed_ahead := limiter.request_steps_ahead(runner)):
                    ahead[runner] = allowed_ahead, version
                own_step_s = step_s[runner % len(step_s)]
                seconds = max(round_trip_s, made_ahead * own_step_s) + count * own_step_s
                event = runner, (made_ahead + count) * config.envs_per_runner, (oldest_version, version)
                heapq.heappush(events, (now + seconds, next(order), event))
        while blocks <= prefetch and (updates := limiter.request_updates(flush=False)):
            blocks, learner_free_at = blocks + 1, max(now, learner_free_at) + updates * update_s
            version = limiter.updates_dispatched if limiter.weights_requested == limiter.updates_dispatched else None
            heapq.heappush(events, (learner_free_at, next(order), (None, updates, version)))
        if not events:
            return limiter, history
        now, _, (runner, amount, version) = heapq.heappop(events)
        if runner is None:
            blocks -= 1
            limiter.record_updates(limiter.updates_done + amount, amount * update_s, with_weights=version is not None)
            published += [version] if version else []
        else:
            oldest_version, version = version
            limiter.record_steps(runner, amount, limiter.updates_done - version, can_sample=True)
            lag = limiter.updates_done - oldest_version
            counts = limiter.steps_since_warm_up, limiter.updates_done
            history.append(Delivery(*counts, lag, runner, amount, now, len(published)))


def config(rate, runners, envs, steps, warm_up=100, lag=256, fragment=2048, block=128, ahead=True):
    limits = lag, fragment, block, 0.15, steps
    return RateLimiterConfig(Fraction(rate), warm_up, runners, envs, *limits, steps_ahead=ahead)


@pytest.mark.parametrize(("runners", "envs"), [(1, 1), (2, 8), (8, 2)])
@pytest.mark.parametrize(("step_s", "update_s"), [(1e-2, 1e-5), (1e-5, 1e-2), (1e-4, 1e-4)])
def test_the_ratio_holds_and_the_lag_is_bounded_whichever_side_is_slower(runners, envs, step_s, update_s):
    limiter, history = simulate(config("1/4", runners, envs, 80_000), [step_s], update_s)
    assert (limiter.steps, limiter.updates_done) == (80_000, 79_900 // 4)
    assert all(0.95 <= trained / (steps / 4) <= 1 for steps, trained, *_ in history if steps > 2000)
    assert max(each.lag for each in history) <= 256


@pytest.mark.parametrize("runners", [1, 2, 8])
@pytest.mark.parametrize("step_s", [1e-5, 1e-4, 2.5e-4, 1e-3, 1e-2])
def test_large_weights_are_published_by_the_fragment_at_little_cost_in_lag_and_time(runners, step_s):
    settings = config("1/4", runners, 4, 120_000, fragment=590, block=2)
    _, every_block = simulate(settings, [step_s], 1e-3)
    limiter, history = simulate(settings, [step_s], 1e-3, large_weights=True)
    assert limiter.weights_published == limiter.updates_done == 119_900 // 4
    assert history[-1].publications <= min(2 * len(history), every_block[-1].publications / 3)
    assert max(each.lag for each in history) <= 256
    assert median(each.lag for each in history) <= median(each.lag for each in every_block) + 256 / 3
    assert history[-1].time <= 1.02 * every_block[-1].time


@pytest.mark.parametrize("runners", [1, 3])
def test_steps_ahead_hide_the_round_trip_within_the_bound_on_the_lag(runners):
    seconds = {}
    for ahead in (False, True):
        settings = config("1/4", runners, 4, 400_000, ahead=ahead)
        limiter, history = simulate(settings, [1e-4], 1e-5, round_trip_s=2.5e-3 / runners)
        assert (limiter.steps, limiter.steps_ahead) == (400_000, {})
        assert max(each.lag for each in history) <= 256
        seconds[ahead] = history[-1].time - next(each.time for each in history if each.steps >= 100_000)
    stepping_s = 300_000 / 4 / runners * 1e-4
    assert seconds[False] > 1.15 * stepping_s
    assert seconds[True] < 1.05 * stepping_s


@pytest.mark.parametrize("lag", range(3, 12))
@pytest.mark.parametrize("update_s", [1e-5, 3e-4])
def test_steps_ahead_keep_to_a_bound_that_is_no_whole_number_of_rounds(lag, update_s):
    _, history = simulate(config("1/4", 1, 1, 4000, lag=lag), [1e-4], update_s)
    assert max(each.lag for each in history) <= lag


def test_results_that_overtake_each_other_leave_the_newest_counts():
    limiter = RateLimiter(config(1, 1, 1, 100, warm_up=0))
    limiter.record_updates(8, 0.0, with_weights=False)
    limiter.record_updates(5, 0.0)
    limiter.record_updates(2, 0.0)
    assert (limiter.updates_done, limiter.weights_published) == (8, 5)


def test_a_learner_that_pauses_between_publications_makes_one_more_update_to_publish():
    limiter = RateLimiter(config(1, 1, 1, 1000, warm_up=0, block=2))
    limiter.has_large_weights = True
    limiter.record_steps(0, 100, lag=0, can_sample=True)
    assert (limiter.request_updates(flush=False), limiter.weights_requested) == (2, 0)
    assert [limiter.request_final_update() for _ in range(2)] == [1, 0]
    assert limiter.weights_requested == limiter.updates_dispatched == 3


def test_a_slow_runner_gets_shorter_fragments_and_does_not_hold_the_others_up():
    _, history = simulate(config("1/4", 2, 1, 200_000), [1e-5, 1e-3], 1e-6)
    later = history[len(history) // 2 :]
    assert max(each.lag for each in later) <= 256
    fast, slow = ([each.fragment_steps for each in later if each.runner == runner] for runner in (0, 1))
    assert 0 < 10 * median(slow) < median(fast)
    # Alone, the fast runner would need 2 s. In step with the slow one, it would need 100.
    assert history[-1].time < 2.2


def test_blocks_are_no_longer_than_the_learner_wants():
    limiter = RateLimiter(config(1, 1, 1, 100, warm_up=0))
    limiter.max_block_updates = 3
    limiter.record_steps(0, 7, lag=0, can_sample=True)
    assert [limiter.request_updates(flush=True) for _ in range(4)] == [3, 3, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("large_weights", [False, True])
def test_no_setting_however_tiny_blocks_both_sides(large_weights):
    steps_by_rate = {"1/512": 570, "1/3": 120, 1: 100, "7/2": 80, 64: 12}  # the last may end within the warm-up
    grid = itertools.product(steps_by_rate, [1, 3], [1, 8], [0, 1, 50], [1, 5], [1, 9], [1, 4], [0, 2])
    for rate, runners, envs, warm_up, lag, fragment, block, prefetch in grid:
        steps = steps_by_rate[rate]
        settings = config(rate, runners, envs, steps, warm_up, lag, fragment, block)
        limiter, _ = simulate(settings, [1e-3, 3e-3], 1e-3, prefetch, large_weights)
        assert limiter.weights_published == limiter.updates_done, settings
        assert steps <= limiter.steps < steps + envs, settings
        assert limiter.updates_done == int(max(0, limiter.steps - warm_up) * Fraction(rate)), settings


def test_warm_up_lasts_until_there_is_a_row_to_sample():
    limiter = RateLimiter(config(1, 1, 1, 100, warm_up=0))
    limiter.record_steps(0, 4, lag=0, can_sample=False)
    assert limiter.request_updates(flush=True) == 0
    limiter.record_steps(0, 1, lag=0, can_sample=True)
    assert limiter.request_updates(flush=True) == 1
