"""A JAX training loop that keeps its weights of every step, 4 MiB each. The manual runs it."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def update(weights, batch):
    gradient = jax.grad(lambda weights: jnp.tanh(batch * weights).sum())(weights)
    return weights - 0.1 * gradient


weights = jax.device_put(np.ones((1024, 1024), np.float32))
history = []
for _ in range(100):
    batch = np.ones((1024, 1024), np.float32)
    weights = update(weights, batch).block_until_ready()
    history.append(weights)
print("Finished 100 steps.")
