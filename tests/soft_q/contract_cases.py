from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from tests.contract.case import Case

SMALL = {"learning_starts": 16, "buffer_size": 500, "batch_size": 16, "train_freq": 4}

CASES = [
    Case(DiscreteSAC, SMALL, actions=("discrete",)),
    Case(DiscreteSAC, SMALL | {"use_actor": True}, actions=("discrete",), label="actor"),
    Case(SoftQ, SMALL, actions=("discrete",)),
    Case(DistralSoftQ, SMALL, actions=("discrete",)),
]
