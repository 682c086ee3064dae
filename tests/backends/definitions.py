"""What the operations mean, in numpy and float64."""

import math

import numpy as np

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def product(x, weights):
    return x.astype(np.float64) @ weights.astype(np.float64).T


def activated(y, gated, activation):
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = np.split(y, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def rms_normed(x, gain, epsilon):
    return x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=-1, keepdims=True) + epsilon) * gain
