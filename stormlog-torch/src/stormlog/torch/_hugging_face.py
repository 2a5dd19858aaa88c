"""The callback for the Trainer of Hugging Face Transformers."""

import sys
from typing import TYPE_CHECKING, Any

from stormlog import trainers
from stormlog.plugin import callers

_CALLBACKS = trainers.require("transformers.trainer_callback", "Transformers")

if TYPE_CHECKING:
    TrainerCallback = object
else:
    TrainerCallback = _CALLBACKS.TrainerCallback


@trainers.guard_hooks
class _LoaderOfEvaluation:
    """No hook comes before an evaluation's first batch, but the handler is given the loader then.

    Without `__get__`, the attribute is read from the instance as before.
    """

    def __set__(self, handler: Any, loader: object) -> None:
        vars(handler)["eval_dataloader"] = loader
        if loader is not None:
            self.evaluation_begins(handler)

    def evaluation_begins(self, handler: Any) -> None:
        if any(isinstance(callback, HuggingFaceCallback) for callback in handler.callbacks):
            _enter_evaluation()


def _enter_evaluation() -> None:
    functions = (frame.f_code.co_name for frame in callers(sys._getframe(1)))
    if function := next((name for name in functions if name in ("evaluate", "predict")), None):
        trainers.enter("predict" if function == "predict" else "validate", function)


_CALLBACKS.CallbackHandler.eval_dataloader = _LoaderOfEvaluation()


@trainers.guard_hooks
class HuggingFaceCallback(TrainerCallback):
    """Marks steps and phases for Stormlog, and adds memory figures to the Trainer's logs."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()
        trainers.leave()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.enter("train", "train")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.enter("train", "train")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.count_step()
        # No hook comes between this one and the end of the evaluation's first batch.
        if control.should_evaluate:
            trainers.enter("validate", "train")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.leave()
        if control.should_evaluate:
            trainers.enter("validate", "train")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()
        _enter_evaluation()

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        trainers.leave("validate")
        # These were the logs. A search for hyperparameters takes their sum as its objective.
        for name in trainers.FIGURES if metrics else ():
            metrics.pop(name, None)

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        trainers.leave("predict")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.leave()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs is not None:
            figures = trainers.figures()
            # The Trainer has made its copy, for trainer_state.json, already.
            for entry in (logs, *state.log_history[-1:]):
                entry.update(figures)

    def _precede_loggers(self) -> None:
        # The first callback is the one that decides when to evaluate.
        trainers.move_first(self, _CALLBACKS.__name__, after=1)
