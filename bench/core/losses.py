"""Per-example losses that attacks maximise."""

import torch
from torch import Tensor


def _split(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    true = logits.gather(1, y[:, None])[:, 0]
    others = logits.scatter(1, y[:, None], -torch.inf)
    return true, others


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """log((1 − p_y) / p_y) for each row of `logits` and its label `y`.

    Cross-entropy is its softplus, so their gradients point the same way. This
    one's gradient does not vanish in rounding when the model is confident.
    """
    true, others = _split(logits, y)
    return others.logsumexp(1) - true


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """Carlini and Wagner's margin: the best wrong one of `logits` minus that of `y`. Above 0, the model is wrong."""
    true, others = _split(logits, y)
    return others.max(1).values - true


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(other_logits)), for each row."""
    log_p = logits.float().log_softmax(1)
    log_q = other_logits.float().log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)
