import pickle

import torch
from scenes import Broken, facts, fail_twice, record_twice, spike
from stormlog_torch.hardware import MIB, Accelerator

import stormlog
from stormlog.torch import LightningCallback

# After the callback, which must suit whichever is imported.
import lightning.pytorch  # isort: skip
import pytorch_lightning  # isort: skip

DATA = torch.utils.data.DataLoader(torch.ones(16, 4), batch_size=2)


def module_for(library, on_step=lambda batch: None):
    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, batch):
            return self.layer(batch).sum()

        def training_step(self, batch, index):
            on_step(index)
            with stormlog.phase("forward"):
                self.log("loss", loss := self(batch))
            return loss

        def validation_step(self, batch, index):
            self(batch)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Module()


def trainer_for(library, logger, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return library.Trainer(
        accelerator="cpu",
        callbacks=[pickle.loads(pickle.dumps(LightningCallback()))],
        logger=logger,
        enable_checkpointing=False,
        **{"max_epochs": 1, "log_every_n_steps": 2, **quiet, **options},
    )


def loggers(library, name):
    kinds = (library.loggers.CSVLogger, library.loggers.TensorBoardLogger)
    return [kind(name, name="", version="") for kind in kinds]


library = lightning.pytorch
module = module_for(library, lambda batch: batch == 4 and spike())
trainer_for(library, loggers(library, "logs")).fit(module, DATA)

module = module_for(pytorch_lightning)
options = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 4}
trainer = trainer_for(pytorch_lightning, loggers(pytorch_lightning, "old-name"), **options)
with record_twice():
    trainer.fit(module, DATA, DATA)
    trainer.test(module, DATA, verbose=False)
    trainer.predict(module, DATA)


def fail(batch):
    raise Broken


fail_twice(lambda: trainer_for(library, False).fit(module_for(library, fail), DATA))


class Unreachable(library.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        if "loss" not in metrics:
            raise ConnectionError("the server is away")


trainer = trainer_for(library, Unreachable("unreachable"))
trainer.fit(module_for(library), DATA)
facts["steps despite the logger"] = trainer.global_step

gpus = Accelerator("xpu", ["a", "b"])
# The stand-in has brought a reset function that the plugin has yet to see.
with stormlog.record("attached-again"):
    pass


def use_gpus(batch):
    gpus.allocate(0, MIB)
    gpus.allocate(1, 10 * MIB, spike=500 * MIB if batch == 2 else 0)
    if batch == 2:
        torch.xpu.reset_peak_memory_stats(1)


trainer_for(library, loggers(library, "gpus")[0]).fit(module_for(library, use_gpus), DATA)
facts["trespasses"] = gpus.trespasses
