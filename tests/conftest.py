import os

import torch
from hypothesis import HealthCheck, settings

# Tests run in parallel processes, and small networks gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
