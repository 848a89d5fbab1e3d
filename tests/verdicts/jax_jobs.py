"""JAX jobs whose need for memory has a known cause. With `mended`, each follows its advice.

usage: jax_jobs.py JOB [mended]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

MENDED = len(sys.argv) > 2


@jax.jit
def predict(weights, batch):
    return jnp.tanh(batch * weights)


@jax.jit
def update(weights, batch):
    return weights - jax.grad(lambda each: predict(each, batch).sum())(weights)


def ones(mebibytes):
    return jax.device_put(np.ones((mebibytes, 512, 512), np.float32))


def kept_history():
    global history
    weights, history = ones(4), []
    for _ in range(90):
        weights = update(weights, ones(4)).block_until_ready()  # site: kept_history
        history.append(np.array(weights) if MENDED else weights)


def evaluate(weights):
    outputs = []
    for _ in range(80):
        output = predict(weights, ones(4)).block_until_ready()  # site: gathered_outputs
        outputs.append(np.array(output) if MENDED else output)


def gathered_outputs():
    weights = ones(4)
    for _ in range(2):
        evaluate(weights)
        for _ in range(100):
            weights = update(weights, ones(4)).block_until_ready()


def large_arrays():
    weights = ones(50 if MENDED else 110)
    for _ in range(20):
        weights = update(weights, ones(len(weights))).block_until_ready()


def deep_gradient():
    """Without `jit`, each layer leaves an array for the backward pass."""

    def loss(weights, values, depth):
        for _ in range(depth):
            values = jnp.tanh(values * weights)
        return values.sum()

    weights = ones(2 if MENDED else 6)
    for depth in 2, 24, 24, 24:  # The first loads the kernels while the device has room for them.
        gradient = jax.grad(loss)(weights, ones(len(weights)), depth)
        weights = (weights - gradient).block_until_ready()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
