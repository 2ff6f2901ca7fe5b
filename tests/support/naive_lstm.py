"""Computes a recurrent encoder's features with plain loops in NumPy, one step of one episode at a time."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class NaiveEncoder:
    """Holds one episode's state. `params` are an `Encoder`'s, with at most one tanh layer before the LSTM."""

    def __init__(self, params):
        self.params = params
        self.cell = self.hidden = np.zeros(len(params["lstm"]["Dense_0"]["kernel"]))

    def step(self, stack, previous):
        features = np.ravel(stack).astype(float)
        if "fcnet" in self.params:
            features = np.tanh(dense(self.params["fcnet"]["Dense_0"], features))
        gates = dense(self.params["lstm_input"], np.concatenate([features, previous]))
        admit, keep, new, show = np.split(gates + self.hidden @ self.params["lstm"]["Dense_0"]["kernel"], 4)
        self.cell = sigmoid(keep + 1) * self.cell + sigmoid(admit) * np.tanh(new)
        self.hidden = sigmoid(show) * np.tanh(self.cell)
        return np.concatenate([self.hidden, features])


def dense(params, x):
    return x @ np.asarray(params["kernel"], float) + np.asarray(params["bias"])
