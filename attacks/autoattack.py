"""Standard AutoAttack (Croce and Hein, 2020), through pyautoattack."""

from typing import Any

from torch import Tensor

from bench import Attack, Batch, Target

from .fast_sort import FastSort
from .library import PlainModel, draw_seed, in_batches, warnings_as_notes

_TARGETS = 9


class AutoAttack(Attack):
    """APGD-CE, targeted APGD-DLR, targeted FAB and Square, each on what the one before left."""

    name = "aa"
    version = 1
    modalities = ("image",)
    black_box = True

    def propose(self, target: Target, batch: Batch) -> Tensor:
        if target.threat.eps == 0:
            return batch.x
        with warnings_as_notes("auto-attack", target.notes):
            run = _adversary(target, batch.x).run_standard_evaluation
            return in_batches(target, lambda x, y: run(x, y, batch_size=len(x))[0], batch)


def square_fits(target: Target, x: Tensor) -> bool:
    return x.ndim == 4 and (target.threat.norm == "linf" or min(x.shape[2:]) >= 5)


def _adversary(target: Target, x: Tensor) -> Any:
    import pyautoattack

    threat = target.threat
    adversary = pyautoattack.AutoAttack(
        PlainModel(target), norm=threat.norm.library_name, eps=threat.eps, seed=draw_seed(), device=x.device
    )
    adversary.fab.perturb = FastSort().around(adversary.fab.perturb)
    apgd_t = adversary.apgd_targeted
    if target.classes <= _TARGETS:
        apgd_t.n_target_classes = adversary.fab.n_target_classes = target.classes - 1
        target.notes.append(
            f"With {target.classes} classes, the targeted attacks try {target.classes - 1} targets, not 9."
        )
    if target.classes < 4:
        apgd_t.dlr_loss_targeted = lambda z, y: (
            z.gather(1, apgd_t.y_target[:, None]) - z.gather(1, y[:, None])
        )[:, 0]
        target.notes.append(
            "Targeted DLR needs four classes, so APGD-T raises its numerator, the logit difference."
        )
    if not square_fits(target, x):
        adversary.attacks_to_run.remove("square")
        target.notes.append("Square in L2 needs images of 5×5 pixels or more, and is left out.")
    if target.random:
        adversary.attacks_to_run = ["apgd-ce", "apgd-t"]
        target.notes.append(
            "Inference is random, so APGD averages its gradients, and FAB and Square are left out."
        )
    return adversary
