"""A TensorFlow loop that keeps its predictions, 4 MiB a step. The manual runs it."""

import numpy as np
import tensorflow as tf

weights = tf.Variable(np.ones((1024, 1024), np.float32))
history = []
for _ in range(100):
    batch = np.ones((1024, 1024), np.float32)
    predictions = tf.tanh(batch * weights)
    history.append(predictions)
print("Finished 100 steps.")
