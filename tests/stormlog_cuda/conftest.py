import sys

import pytest
from stormlog_cuda import stand_in


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVML is a Linux library")
    return stand_in.build(tmp_path_factory.mktemp("nvml"))
