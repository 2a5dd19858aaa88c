"""A deep stack in BrainState, with and without checkpointing. It needs `brainstate`."""

import brainstate
import jax
import jax.numpy as jnp

import stormlog.jax

DEPTH, WIDTH, BATCH = 32, 256, 2048


class Stack(brainstate.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = brainstate.ParamState(jnp.full((DEPTH, WIDTH, WIDTH), 1 / WIDTH))
        self.calls = brainstate.ShortTermState(jnp.zeros((), jnp.int32))

    def update(self, x, checkpoint):
        def layer(x, weights):
            return x + jnp.tanh(x @ weights), None

        self.calls.value += 1
        layer = brainstate.transform.checkpoint(layer) if checkpoint else layer
        return brainstate.transform.scan(layer, x, self.weights.value)[0]


model = Stack()


@brainstate.transform.jit(static_argnames="checkpoint")
def train_step(x, *, checkpoint):
    def loss():
        return jnp.mean(model(x, checkpoint) ** 2)

    model.weights.value -= 0.01 * brainstate.transform.grad(loss, model.weights)()


if __name__ == "__main__":
    batch = jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float32)
    plain = stormlog.jax.estimate(train_step, batch, checkpoint=False)
    checkpointed = stormlog.jax.estimate(train_step, batch, checkpoint=True)
    print(plain, checkpointed, f"The model has been called {model.calls.value} times.", sep="\n\n")
