"""Train a small network with MLX. With --leak, it keeps the predictions of every batch."""

import sys
import time

import mlx.core as mx
from mlx import nn, optimizers

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1024))
optimizer = optimizers.Adam(learning_rate=1e-3)
loss_and_gradients = nn.value_and_grad(model, lambda x, y: nn.losses.mse_loss(model(x), y))
predictions = []

for _ in range(300):
    inputs = mx.random.normal((256, 16))
    loss, gradients = loss_and_gradients(inputs, mx.tile(inputs, (1, 64)))
    optimizer.update(model, gradients)
    outputs = model(inputs)
    mx.eval(model.parameters(), optimizer.state, outputs)
    if "--leak" in sys.argv:
        predictions.append(outputs)
    time.sleep(0.02)  # stands for loading the next batch
print(f"final loss {loss.item():.3f}")
