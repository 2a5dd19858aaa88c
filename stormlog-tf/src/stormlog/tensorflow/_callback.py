"""The callback for Keras, on any of its backends."""

from typing import TYPE_CHECKING, Any

from stormlog import trainers

if TYPE_CHECKING:
    Callback = object
else:
    Callback = trainers.require("keras", "Keras").callbacks.Callback


@trainers.guard_hooks
class KerasCallback(Callback):
    """Marks steps and phases for Stormlog, and adds memory figures to each epoch's logs."""

    def on_train_begin(self, logs: Any = None) -> None:
        trainers.move_first(self, "keras.src.callbacks.callback_list")
        trainers.leave()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        trainers.enter("train", "fit")

    # For a callback that listens for a batch's end, Keras waits for the device at every batch.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        trainers.enter("train", "fit")
        trainers.count_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainers.leave()
        if logs is not None:
            logs.update(trainers.figures())

    def on_test_begin(self, logs: Any = None) -> None:
        trainers.leave()
        trainers.enter("validate", "evaluate")

    def on_test_end(self, logs: Any = None) -> None:
        trainers.leave()

    def on_predict_begin(self, logs: Any = None) -> None:
        trainers.leave()
        trainers.enter("predict", "predict")

    def on_predict_end(self, logs: Any = None) -> None:
        trainers.leave()
