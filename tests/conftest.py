import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Tests run in parallel processes, and small networks gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def quick_exports():
    """torch rebuilds its tables of operators for every export, which takes most of the time. Once will do."""
    pytest.importorskip("onnxscript")
    from torch.export import decomp_utils, exported_program
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        for module in (exported_program, decomp_utils):
            patch.setattr(module, "_collect_all_valid_cia_ops", functools.cache(module._collect_all_valid_cia_ops))
        yield
