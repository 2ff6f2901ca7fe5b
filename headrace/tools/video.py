"""Records an env's episodes in a video file, without a display."""

import inspect
import math
import os
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from headrace.actors.envs.batched import is_batched
from headrace.actors.envs.factory import EnvFactory, takes_keywords
from headrace.actors.envs.jax_envs.sources import JaxSource
from headrace.actors.envs.libraries import LibrarySource
from headrace.actors.envs.multi_agent.kinds import is_multi_agent
from headrace.core import imports
from headrace.errors import InputError, needs_extra

# Each suffix maps to a codec and its pixel format.
CODECS = {".mp4": ("h264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}
DEFAULT_FPS = 30
SMALLEST_SIDE = 128  # Smaller frames are enlarged by repeating their pixels.
_NO_VECTOR_VIDEO = "--video: a vector env cannot be recorded. Name a single env with --env."
_NO_JAX_VIDEO = "--video: of the JAX envs, only Gymnasium's functional ones, such as phys2d/..., can be recorded."


class VideoWriter:
    """Writes frames to a video file. Each is encoded as it comes, so a long video takes no memory."""

    def __init__(self, path: Path) -> None:
        self._av = imports.import_extra("av", "--video", "video")
        self._path = path
        self._stream: Any = None  # PyAV's video stream is made for the size of the first frame.
        # These let pygame and MuJoCo render without a display.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")

    def __enter__(self) -> Self:
        self._file = self._av.open(str(self._path), "w", format=self._path.suffix.lower()[1:])
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if self._stream:
                self._file.mux(self._stream.encode())

    def add(self, frame: np.ndarray, fps: float) -> None:
        """Appends a frame of uint8 [height, width, 3]. The first frame's size and `fps` hold for the whole video."""
        zoom = math.ceil(SMALLEST_SIDE / min(frame.shape[:2]))
        if zoom > 1:
            frame = frame.repeat(zoom, axis=0).repeat(zoom, axis=1)
        # These codecs take only even sides.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if self._stream is None:
            codec, pixel_format = CODECS[self._path.suffix.lower()]
            self._stream = self._file.add_stream(codec, rate=Fraction(fps).limit_denominator(100))
            self._stream.height = frame.shape[0]
            self._stream.width = frame.shape[1]
            self._stream.pix_fmt = pixel_format
        video_frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        self._file.mux(self._stream.encode(video_frame))


class RecordingEnvFactory(EnvFactory):
    """Makes envs with `render_mode: rgb_array`, and sends their frames to a `VideoWriter`."""

    def __init__(self, env_factory: EnvFactory, writer: VideoWriter) -> None:
        super().__init__(env_factory.source, env_factory.settings)
        self._writer = writer
        if isinstance(self.source, LibrarySource):
            raise InputError("--video: the envs of EnvPool and of ale-py's vector env cannot be recorded.")
        if isinstance(self.source, JaxSource):
            raise InputError(_NO_JAX_VIDEO)
        if isinstance(self.source, EnvSpec) and self.source.entry_point is None:
            raise InputError(_NO_VECTOR_VIDEO)

    def make(self, worker_index: int, vector_index: int) -> Any:
        """Returns a new env that records its episodes."""
        env = super().make(worker_index, vector_index)
        if is_multi_agent(env):
            innermost = getattr(env, "unwrapped", env)
            if getattr(innermost, "render_mode", "") is None:
                innermost.render_mode = "rgb_array"
            return _RecordingParallelEnv(env, self._writer)
        if is_batched(env) or not isinstance(env, gym.Env):
            raise InputError(_NO_VECTOR_VIDEO)
        if self.gives_jax_env and not env.metadata["render_fps"]:
            raise InputError(_NO_JAX_VIDEO)
        if getattr(env.unwrapped, "render_mode", "") is None:
            env.unwrapped.render_mode = "rgb_array"  # The user's factory has not passed it on.
        return _RecordingWrapper(env, self._writer)

    def _own_config(self) -> dict[Any, Any]:
        """Returns the env's config, with `render_mode` added unless the env's signature cannot take it."""
        config = super()._own_config()
        factory = self.source
        if isinstance(factory, EnvSpec):
            entry = factory.entry_point
            factory = gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry
        elif not takes_keywords(factory, config):
            return config | {"render_mode": "rgb_array"}
        parameters = inspect.signature(factory).parameters.values()
        takes_render_mode = any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)
        return config | {"render_mode": "rgb_array"} if takes_render_mode else config


class _Recording:
    """Wraps an env, and records one frame for each state of each episode that makes a step."""

    def __init__(self, env: Any, writer: VideoWriter) -> None:
        self.env = env
        self._writer = writer
        self._fps = getattr(env, "metadata", {}).get("render_fps") or DEFAULT_FPS
        self._was_just_reset = False

    def reset(self, **arguments: Any) -> Any:
        # The first state is recorded at the first step, so that the reset after the last episode adds no frame.
        self._was_just_reset = True
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self._was_just_reset:
            self._was_just_reset = False
            self._record_frame()
        outcome = self.env.step(action)
        self._record_frame()
        return outcome

    def _record_frame(self) -> None:
        try:
            rendered = self.env.render() if hasattr(self.env, "render") else None
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"{needs_extra('--video', 'video')}\n({error})") from None
        except NotImplementedError:
            rendered = None
        self._writer.add(_as_rgb_frame(rendered), self._fps)


class _RecordingWrapper(_Recording, gym.Wrapper[Any, Any, Any, Any]):
    """Records a Gymnasium env."""

    def __init__(self, env: gym.Env[Any, Any], writer: VideoWriter) -> None:
        gym.Wrapper.__init__(self, env)
        _Recording.__init__(self, env, writer)


class _RecordingParallelEnv(_Recording):
    """Records a PettingZoo parallel env."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def _as_rgb_frame(rendered: object) -> np.ndarray:
    """Returns what an env's `render()` gave as uint8 [height, width, 3], or raises if it is not such an image."""
    if isinstance(rendered, np.ndarray):
        frame = rendered
        if frame.ndim == 3:
            frame = frame[..., :3]  # This drops an alpha channel.
            if frame.dtype.kind == "f":
                frame = (frame.clip(0, 1) * 255).round().astype(np.uint8)
        if frame.shape[2:] == (3,) and frame.dtype == np.uint8:
            return frame
        description = f"{rendered.dtype}{list(rendered.shape)}"
    else:
        description = type(rendered).__name__
    raise InputError(
        f"--video: the env's render() gave {description}. It is given render_mode rgb_array, in its config or as "
        "an argument, and must then give [height, width, 3]: uint8, or floats from 0 to 1."
    )
