"""A hash that is equal only where the processor and the libraries round alike."""

from functools import cache
from importlib.metadata import version

import torch
from torch.nn.functional import conv2d

from bench._util.hashing import digest
from bench._util.seeding import seeded
from bench._util.tensor_files import digest_tensors
from bench._util.threads import threads_set


@cache
def arithmetic() -> str:
    """Processors of one name may round differently, so this looks at the last bits of some results."""
    with seeded("arithmetic"), threads_set(1), torch.enable_grad():
        x = torch.randn(4, 16, 12, 12, requires_grad=True)
        kernel = torch.randn(32, 16, 3, 3, requires_grad=True)
        head = torch.randn(3200, 10)
        logits = conv2d(x, kernel).tanh().flatten(1) @ head
        gradients = torch.autograd.grad(logits.log_softmax(1).square().sum(), [x, kernel])
    results = digest_tensors({"logits": logits, "input": gradients[0], "kernel": gradients[1]})
    return digest(results, [version(name) for name in ("fedrobustbench", "torch", "transformers")])
