import pickle

import numpy as np
from scenes import Broken, facts, fail_twice, record_twice, spike

from stormlog.tensorflow import KerasCallback

# After the scenes, which spare it its slow imports.
import keras  # isort: skip

X, Y = np.ones((16, 4), "float32"), np.ones((16, 1), "float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")


def fit(callbacks, **options):
    return model.fit(X, Y, batch_size=4, callbacks=callbacks, verbose=0, **options)


def on_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: action(epoch))


callback = pickle.loads(pickle.dumps(KerasCallback()))
callbacks = [keras.callbacks.CSVLogger("metrics.csv"), on_epoch(lambda n: n == 2 and spike())]
if keras.backend.backend() == "tensorflow":
    callbacks.append(keras.callbacks.TensorBoard("logs", write_graph=False))
callbacks.append(callback)
facts["history"] = fit(callbacks, epochs=4).history
facts["is still last"] = callbacks[-1] is callback
facts["dispatches early"] = [
    keras.callbacks.CallbackList(some)._async_train for some in ([], [callback])
]

with record_twice():
    fit([callback], epochs=2, validation_data=(X, Y))
    model.predict(X, callbacks=[callback], verbose=0)


def fail(epoch):
    raise Broken


fail_twice(lambda: fit([callback, on_epoch(fail)]))
