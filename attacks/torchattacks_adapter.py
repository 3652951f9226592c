"""The attacks of the torchattacks library, at the threat's radius."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from bench import Attack, Batch, BenchError, Settings, Target, Threat, missing_extra, unknown

from .library import PlainModel, draw_seed, in_batches

_TARGETED_DLR = ("APGDT", "AutoAttack")


class TorchAttack(Attack):
    """An attack of torchattacks with its default steps, such as torchattacks:MIFGSM. It needs the extra."""

    name = "torchattacks:NAME"
    version = 1
    modalities = ("image",)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        # The library states each attack's norms only in its docstring.
        measures = (self._class().__doc__ or "").partition("Distance Measure :")[2].split("\n")[0]
        if Threat(settings.norm, settings.eps).norm.library_name not in measures:
            kind = f"an{measures}" if measures else "not a norm-bounded"
            raise BenchError(
                f"torchattacks:{self.argument} is {kind} attack, and the norm is {settings.norm}."
            )

    def propose(self, target: Target, batch: Batch) -> Tensor:
        cls = self._class()
        eps = target.threat.eps
        if eps == 0:
            return batch.x
        if cls.__name__ in _TARGETED_DLR and target.classes < 4:
            raise BenchError(f"torchattacks:{self.argument} needs at least four classes. Use aa.")
        defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
        offered = {"eps": eps, "norm": target.threat.norm.library_name, "n_classes": min(target.classes, 10)}
        if "alpha" in defaults and "eps" in defaults:
            offered["alpha"] = eps * defaults["alpha"] / defaults["eps"]
        options = {key: value for key, value in offered.items() if key in defaults}
        shown = {key: value for key, value in (defaults | options).items() if key in (*options, "steps")}
        target.notes.append(f"{cls.__name__}({', '.join(f'{key}={value}' for key, value in shown.items())})")
        if "eps" not in defaults:
            target.notes.append("It has no radius of its own, so what it finds is projected onto the ball.")

        model = PlainModel(target)
        # The library takes its device from a parameter, which a model need not have.
        model.anchor = nn.Parameter(batch.x.new_zeros(()), requires_grad=False)
        attack = cls(model, **options, **({"seed": draw_seed()} if "seed" in defaults else {}))
        with torch.enable_grad():
            return in_batches(target, attack, batch)

    def _class(self) -> Any:
        try:
            import torchattacks
        except ImportError:
            raise missing_extra(f"torchattacks:{self.argument}", "torchattacks") from None
        names = {name.lower(): name for name in torchattacks.__all__ if name not in torchattacks.__wrapper__}
        if self.argument.lower() not in names:
            raise unknown("attack of torchattacks", self.argument, names)
        return getattr(torchattacks, names[self.argument.lower()])
