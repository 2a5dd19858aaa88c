# A large model's layers are read one by one, which is steady growth until the work begins.
# expect: healthy
import time

import torch

torch.set_num_threads(1)
model, started_s = torch.nn.Sequential(), time.monotonic()
for _ in range(150):
    model.append(torch.nn.Linear(1024, 512))
    time.sleep(0.035)
# A busy machine slows the loading more than the work, which must keep its share of the run.
steps = int(0.7 * (time.monotonic() - started_s) / 0.025)
with torch.no_grad():
    for step in range(steps):
        model[step % 150](torch.ones(8, 1024))
        time.sleep(0.025)
