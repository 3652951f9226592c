"""A defence's changes to the suite's model."""

from bench.core.classifier import Classifier
from bench.core.defence import Defence
from bench.errors import BenchError


def adapts_model(cls: type[Defence]) -> bool:
    return cls.adapt_model is not Defence.adapt_model


def adapted(model: Classifier, defence: Defence) -> Classifier:
    if not adapts_model(type(defence)):
        return model
    result = defence.adapt_model(model)
    if not isinstance(result, Classifier):
        raise BenchError(
            f"{defence.name}: adapt_model() must return the model or a bench.Wrapper around it, "
            f"not a {type(result).__name__}."
        )
    shared = result.shared()
    for name, parameter in result.named_parameters():
        if parameter.requires_grad and name not in shared:
            raise BenchError(
                f"{defence.name}: the model cannot save its new weight '{name}'. Return a bench.Wrapper around it."
            )
    return result
