"""From a plant's CSV log to an ONNX controller, with no env. It needs the `offline` and `onnx` extras."""

import csv
from collections.abc import Callable

import numpy as np
import onnxruntime

import headrace

CONFIG = {
    "run": "IQL",
    "stop": {"learners/num_updates_lifetime": 3000},
    "config": {
        "input": "plant.csv",
        "input_config": {
            "columns": {"obs": ["temperature", "flow"], "action": ["valve"], "reward": "profit", "episode": "batch_id"}
        },
        "action_space": {"low": [0], "high": [100]},
        "gamma": 0.9,
        "tau": 0.02,
        "actor_lr": 0.002,
        "critic_lr": 0.002,
        "value_lr": 0.002,
        "policy_model_config": {"fcnet_hiddens": [32, 32]},
        "q_model_config": {"fcnet_hiddens": [32, 32]},
        "data_evaluation": {"fqe_updates": 2000},
        "seed": 0,
    },
}


def run_batch(choose_valve: Callable[[float, float], float], rng: np.random.Generator) -> list[list[float]]:
    """Stands in for the plant, which Headrace never sees: a tank that steam heats, and that should be at 60 degrees."""
    temperature, flow = rng.uniform(40, 80), rng.uniform(1, 3)
    rows = []
    for _ in range(30):
        valve = float(np.clip(choose_valve(temperature, flow), 0, 100))
        next_temperature = temperature + 0.1 * valve - 0.05 * flow * (temperature - 20)
        rows.append([temperature, flow, valve, 1 - abs(next_temperature - 60) / 10])
        temperature = next_temperature
    return rows


def write_log(path: str, rng: np.random.Generator) -> None:
    """Logs 200 batches of operators who each have a favourite setting, and an unsteady hand."""
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["batch_id", "temperature", "flow", "valve", "profit"])
        for batch_id in range(200):
            favourite = rng.uniform(20, 60)
            rows = run_batch(lambda *_, favourite=favourite: rng.normal(favourite, 25), rng)
            writer.writerows([batch_id, *row] for row in rows)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    write_log("plant.csv", rng)
    result = headrace.train(CONFIG)
    headrace.export(result.path, "controller.onnx")

    session = onnxruntime.InferenceSession("controller.onnx")

    def controller(temperature: float, flow: float) -> float:
        (actions,) = session.run(None, {"obs": np.array([[temperature, flow]], np.float32)})
        return actions.item()

    offline = result.metrics["offline"]
    print(f"discounted profit of a batch in the log: {offline['data_discounted_return_mean']:.2f}")
    print(f"with the controller, as estimated from the log: {offline['fqe_discounted_return']:.2f}")
    profits = [[row[-1] for row in run_batch(controller, rng)] for _ in range(100)]
    print(f"with the controller, in the plant: {np.mean(profits @ 0.9 ** np.arange(30)):.2f}")
