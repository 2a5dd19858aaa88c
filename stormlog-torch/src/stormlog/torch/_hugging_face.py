"""The callback for the Trainer of Hugging Face Transformers."""

from typing import TYPE_CHECKING, Any

from stormlog import trainers
from stormlog._base import lazy
from stormlog.trainers import harmless

_CALLBACKS = "transformers.trainer_callback"

if TYPE_CHECKING:
    TrainerCallback = object
else:
    TrainerCallback = lazy.require(_CALLBACKS).TrainerCallback


class _LoaderOfEvaluation:
    """No hook comes before an evaluation's first batch, but the handler is given the loader then.

    Without `__get__`, the attribute is read from the instance as before.
    """

    def __set__(self, handler: Any, loader: object) -> None:
        vars(handler)["eval_dataloader"] = loader
        if loader is not None:
            _evaluation_begins(handler)


@harmless
def _evaluation_begins(handler: Any) -> None:
    if any(isinstance(callback, HuggingFaceCallback) for callback in handler.callbacks):
        _enter_evaluation()


def _enter_evaluation() -> None:
    if call := trainers.running("evaluate", "predict"):
        function = call.f_code.co_name
        trainers.enter("predict" if function == "predict" else "validate", function)


lazy.require(_CALLBACKS).CallbackHandler.eval_dataloader = _LoaderOfEvaluation()


class HuggingFaceCallback(TrainerCallback):
    """Marks steps and phases for Stormlog, and adds memory figures to the Trainer's logs."""

    @harmless
    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()

    @harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()
        trainers.leave()

    @harmless
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.enter("train", "train")

    @harmless
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.enter("train", "train")

    @harmless
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.count_step()
        # No hook comes between this one and the end of the evaluation's first batch.
        if control.should_evaluate:
            trainers.enter("validate", "train")

    @harmless
    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.leave()
        if control.should_evaluate:
            trainers.enter("validate", "train")

    @harmless
    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._precede_loggers()
        _enter_evaluation()

    @harmless
    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        trainers.leave("validate")
        # These were the logs. A search for hyperparameters takes their sum as its objective.
        for name in trainers.NAMES if metrics else ():
            metrics.pop(name, None)

    @harmless
    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        trainers.leave("predict")

    @harmless
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainers.leave()

    @harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs is not None:
            figures = trainers.figures()
            # The Trainer has made its copy, for trainer_state.json, already.
            for entry in (logs, *state.log_history[-1:]):
                entry.update(figures)

    def _precede_loggers(self) -> None:
        # The first callback is the one that decides when to evaluate.
        trainers.go_first(self, _CALLBACKS, after=1)
