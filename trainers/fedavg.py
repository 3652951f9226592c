"""FedAvg (McMahan et al., 2017)."""

from bench import Defence


class FedAvg(Defence):
    """No defence: cross-entropy on clean examples, and an average of the weights."""

    name = "fedavg"
    version = 1
