"""Playing a saved policy on its env."""

import ast
import logging
from contextlib import ExitStack
from typing import Any

from headrace import imports
from headrace.actors.envs import EnvLookupError, EnvMaker
from headrace.actors.evaluator import Evaluator
from headrace.checkpoint import Checkpoint, read_from
from headrace.errors import EnvError, InputError
from headrace.places import Location, output_file
from headrace.policy import inference_of
from headrace.tools.video import CODECS, Film, FilmingMaker

log = logging.getLogger("headrace")


def evaluate(
    run: Location, episodes: int, seed: int, env: str | None = None, video: Location | None = None
) -> dict[str, Any]:
    """Exactly this many greedy episodes, the first reset with the seed."""
    checkpoint, policy = read_from(run, lambda saved: (saved, inference_of(saved).published()))
    with ExitStack() as stack:
        film = (
            stack.enter_context(Film(stack.enter_context(output_file(video, "--video", [*CODECS])))) if video else None
        )
        maker = _maker(checkpoint, env)
        try:
            evaluator = Evaluator(FilmingMaker(maker, film) if film else maker, checkpoint.specs, seed, explore=False)
            stack.callback(evaluator.close)
            played = evaluator.play(policy, 0, episodes).episodes
        except EnvError as error:
            raise error.__cause__ if isinstance(error.__cause__, InputError) else error from None
    returns = [episode_return for episode_return, _ in played]
    return {
        "episode_return_mean": sum(returns) / len(returns),
        "episode_returns": returns,
        "episode_lengths": [length for _, length in played],
    }


def _maker(checkpoint: Checkpoint, env: str | None) -> EnvMaker:
    manifest, settings = checkpoint.manifest, checkpoint.settings
    if manifest["env_config_literal"]:
        settings = settings.model_copy(update={"env_config": ast.literal_eval(manifest["env_config_literal"])})
    else:
        log.warning("Notice: env_config held objects, which a checkpoint keeps only as text.")
    imports.look_in(manifest["source_directory"])
    name = env or manifest["config"]["env"]
    try:
        if name.startswith(("__main__:", "headrace_config:")) or "<" in name:
            raise EnvLookupError(f"{name} was defined in the training script.")
        return EnvMaker(name, settings)
    except EnvLookupError as error:
        remedy = "" if env else " Name it with --env module:Name, or use headrace.load_policy in a script that has it."
        raise InputError(f"{checkpoint.path}: env: {error}{remedy}") from None
