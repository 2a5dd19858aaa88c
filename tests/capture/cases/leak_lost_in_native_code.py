# Native code takes a reference to each array, and never gives it back.
# expect: leak cause=native
import ctypes
import time

import numpy as np
from searching import until_traced

for _ in until_traced(300):
    array = np.ones(8192)  # blame
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))
    time.sleep(0.01)
