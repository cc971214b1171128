"""Data-parallel gradient descent: each rank fits its share of the data, and allreduce sums the gradients."""

import numpy as np
from mpi4py import MPI

SAMPLES, FEATURES, STEPS, RATE = 4096, 8, 200, 0.1

world = MPI.COMM_WORLD
random = np.random.default_rng(0)  # every rank makes the same data, and keeps its own rows
truth = random.normal(size=FEATURES)
inputs = random.normal(size=(SAMPLES, FEATURES))
targets = inputs @ truth + random.normal(scale=0.1, size=SAMPLES)
inputs, targets = inputs[world.rank :: world.size], targets[world.rank :: world.size]

weights = np.zeros(FEATURES)
for _ in range(STEPS):
    gradient = 2 * inputs.T @ (inputs @ weights - targets) / SAMPLES
    world.Allreduce(MPI.IN_PLACE, gradient)
    weights -= RATE * gradient

loss = world.allreduce(np.sum((inputs @ weights - targets) ** 2)) / SAMPLES
if world.rank == 0:
    print(f"{world.size} rank(s): loss {loss:.6f} after {STEPS} steps")
