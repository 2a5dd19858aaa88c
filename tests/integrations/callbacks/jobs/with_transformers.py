import pickle

import torch
from scenes import Broken, facts, fail_twice, record_twice, spike
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainingArguments
from transformers.integrations import TensorBoardCallback

import stormlog
from stormlog.torch import HuggingFaceCallback

DATA = [{"x": torch.ones(4), "labels": torch.ones(1)}] * 16


class Model(torch.nn.Module):
    def __init__(self, on_call=lambda calls: None):
        super().__init__()
        self.layer, self.on_call, self.calls = torch.nn.Linear(4, 1), on_call, 0

    def forward(self, x, labels):
        self.on_call(self.calls)
        self.calls += 1
        with stormlog.phase("forward"):
            return {"loss": (self.layer(x) - labels).square().mean()}


def trainer_for(model, callbacks, **options):
    options = {"num_train_epochs": 1, "logging_steps": 2, "report_to": "none", **options}
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    return Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=callbacks)


callback = pickle.loads(pickle.dumps(HuggingFaceCallback()))
trainer = trainer_for(Model(lambda calls: calls == 4 and spike()), [])
trainer.add_callback(TensorBoardCallback(SummaryWriter("logs")))
trainer.add_callback(callback)
trainer.train()
facts["history"] = trainer.state.log_history
facts["evaluation"] = trainer.evaluate()

options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "report_to": "tensorboard"}
trainer = trainer_for(Model(), [HuggingFaceCallback], eval_strategy="epoch", **options)
with record_twice():
    trainer.train()
    trainer.predict(DATA)


def fail(calls):
    raise Broken


fail_twice(lambda: trainer_for(Model(fail), [callback]).train())
