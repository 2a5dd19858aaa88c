# A large model's layers are read one by one, which is steady growth until the work begins.
# expect: healthy
import time

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential()
for _ in range(150):
    model.append(torch.nn.Linear(1024, 512))
    time.sleep(0.035)
with torch.no_grad():
    for step in range(160):
        model[step % 150](torch.ones(8, 1024))
        time.sleep(0.025)
