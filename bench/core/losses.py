"""Per-example losses that attacks maximise."""

import torch
from torch import Tensor


def _split(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    return logits.gather(1, y[:, None])[:, 0], logits.scatter(1, y[:, None], -torch.inf)


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """log((1 − p_y) / p_y). Cross-entropy is its softplus, so their gradients point the same way.

    This one's gradient does not vanish in rounding when the model is confident.
    """
    true, others = _split(logits, y)
    return others.logsumexp(1) - true


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """Carlini and Wagner's margin: the best wrong logit minus the true one. Above 0, the model is wrong."""
    true, others = _split(logits, y)
    return others.max(1).values - true


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(other_logits))."""
    log_p, log_q = logits.float().log_softmax(1), other_logits.float().log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)
