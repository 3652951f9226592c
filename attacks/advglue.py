"""AdvGLUE (Wang et al., 2021): fixed adversarial examples for GLUE, most with their clean originals."""

import hashlib
import json

from bench import BenchError, Examples, PairedAttack, PairedSet, Settings, Text, data_file

# The Hub's copy has no originals.
URL = "https://adversarialglue.github.io/dataset/dev_ann.json"
SHA256 = "c30d236d15577530d9cd62419e1f4116b1835391d373fef51a2a7328ea1b2be3"
# Each data set's fields, and its classes in the order of GLUE's label ids.
_TASKS = {
    "glue_sst2": (("sentence",), ("negative", "positive")),
    "glue_qqp": (("question1", "question2"), ("not_duplicate", "duplicate")),
    "glue_mnli": (("premise", "hypothesis"), ("entailment", "neutral", "contradiction")),
    "glue_qnli": (("question", "sentence"), ("entailment", "not_entailment")),
}


class AdvGLUE(PairedAttack):
    """The development set of the suite's GLUE task: accuracy, and ASR on the rows that have an original."""

    name = "advglue"
    version = 1

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.data not in _TASKS:
            raise BenchError(f"AdvGLUE has examples for {', '.join(_TASKS)}, and none for '{settings.data}'.")
        if settings.split == "validation":
            raise BenchError(
                "AdvGLUE is test data, so it has no part in a validation run. Name the other attacks, as in "
                "--attack fgsm --attack pgd-20."
            )

    def load(self, settings: Settings, class_names: list[str]) -> PairedSet:
        (fields, classes) = _TASKS[settings.data]
        task = settings.data.removeprefix("glue_")
        # A copy of GLUE without class names has GLUE's own ids.
        ids = {glue_id: glue_id for glue_id in range(len(classes))}
        if set(classes) <= set(class_names):
            ids = {glue_id: class_names.index(name) for glue_id, name in enumerate(classes)}
        path = data_file("advglue", URL, SHA256)
        try:
            rows = json.loads(path.read_bytes())[task]
            texts = [tuple(row[field] for field in fields) for row in rows]
            originals = [tuple(row.get(f"original_{field}", row[field]) for field in fields) for row in rows]
            labels = [ids[row["label"]] for row in rows]
            kinds = [f"{row['data_construction']}/{row['method']}" for row in rows]
            if not rows or not all(isinstance(field, str) for text in texts + originals for field in text):
                raise ValueError("it has no rows, or a field that is not a text")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchError(
                f"{path} does not hold AdvGLUE's annotated rows for {task}: {error!r}"
            ) from error
        paired: list[Text | None] = [
            None if old == new else old for old, new in zip(originals, texts, strict=True)
        ]
        content = json.dumps([texts, paired, labels, kinds]).encode()
        return PairedSet(
            Examples.from_texts(texts, labels), paired, kinds, hashlib.sha256(content).hexdigest()[:16]
        )
