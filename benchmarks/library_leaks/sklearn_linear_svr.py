# Each fit of a LinearSVR leaves behind arrays that liblinear, in C++, allocated for the samples.
# After https://github.com/scikit-learn/scikit-learn/pull/34256.
# expect: leak needs=scikit-learn==1.9.0,joblib==1.5.2,threadpoolctl==3.6.0 cause=native library=sklearn
# fixed: scikit-learn==1.9.1,joblib==1.5.2,threadpoolctl==3.6.0
# ruff: noqa: E501
import time
import warnings

import numpy as np
from sklearn.svm import LinearSVR

warnings.simplefilter("ignore")
random = np.random.default_rng(0)

end = time.monotonic() + 12
while time.monotonic() < end:
    window = random.random((40_000, 2))
    target = window @ [2.0, -1.0]
    model = LinearSVR(max_iter=1).fit(window, target)  # blame
    forecast = model.predict(window[-100:])
    time.sleep(0.04)
