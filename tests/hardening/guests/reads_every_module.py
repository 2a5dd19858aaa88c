"""As freezegun does, to find whoever has imported the clock."""

import sys
import time

for name, module in list(sys.modules.items()):
    if name.startswith("stormlog"):
        for attribute in dir(module):
            getattr(module, attribute)
time.sleep(0.6)
print({"numpy", "torch", "jax", "tensorflow"} & set(sys.modules), "done")
