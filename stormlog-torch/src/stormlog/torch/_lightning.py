"""The callback for Lightning, under either of its names."""

from typing import TYPE_CHECKING, Any

from stormlog import trainers
from stormlog.plugin import is_installed


def _base() -> type:
    """Each package takes only its own class, and one is installed with the other."""
    homes = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    bases, errors = [], []
    for package in [name for name in homes if is_installed(name)] or ["lightning"]:
        try:
            bases.append(trainers.require(homes[package], "Lightning").Callback)
        except ImportError as error:
            errors.append(error)
    if not bases:
        raise errors[0]
    return type("Callback", tuple(bases), {})


if TYPE_CHECKING:
    Callback = object
else:
    Callback = _base()


@trainers.guard_hooks
class LightningCallback(Callback):
    """Marks steps and phases for Stormlog, and sends memory figures to the trainer's loggers."""

    _global_step = 0

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        trainers.enter("train")

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._global_step = trainer.global_step
        # Validation may have come in the middle of the epoch.
        trainers.enter("train")

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Otherwise the batch has only added to the gradients.
        if trainer.global_step != self._global_step:
            trainers.count_step()
            step, every = _steps_logged(trainer), trainer.log_every_n_steps
            if every and (step + 1) % every == 0:
                _log(trainer, step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _finish(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        trainers.enter("sanity check" if trainer.sanity_checking else "validate")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        trainers.leave()
        if trainer.state.fn == "validate":
            _finish(trainer)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        trainers.enter("test")

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        _finish(trainer)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        trainers.enter("predict")

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        _finish(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _finish(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainers.leave()


def _steps_logged(trainer: Any) -> int:
    """The axis of Lightning's own figures. With two optimizers, `global_step` runs ahead of it."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _finish(trainer: Any) -> None:
    trainers.leave()
    _log(trainer, max(_steps_logged(trainer) - 1, 0))


def _log(trainer: Any, step: int) -> None:
    # `pl_module.log` would copy each figure to the device and wait to get it back.
    if figures := trainers.figures():
        for logger in trainer.loggers:
            logger.log_metrics(dict(figures), step=step)
