"""The steps of `bench eval` and `bench.evaluate`, from their arguments to a result."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from bench._util.progress import Progress
from bench.errors import BenchError
from bench.loading.pixels import Pixels
from bench.plugins.versions import begin_command
from bench.settings import Settings
from bench.standalone.assessment import Request, Subject, assess
from bench.standalone.inputs import Inputs, open_inputs
from bench.standalone.networks import Network, check_model_name, load_network
from bench.standalone.options import Options, make_request, make_settings
from bench.standalone.result import Result
from bench.standalone.subjects import paired
from bench.standalone.trained_run import TrainedRun, find_run

# For each pixel value, an attack holds at least four floats: the clean one, a candidate, its gradient and the best.
_ATTACK_BYTES = 16


def evaluate(model: str | Network, data: str | Inputs | None, options: Options, progress: Progress) -> Result:
    """`model` and `data` are in memory, or named as on the command line. A run needs no data."""
    begin_command()
    run = find_run(model) if isinstance(model, str) else None
    if run:
        run.check(options)
    elif isinstance(model, str):
        check_model_name(model, options.weights)
    if not run and (data is None or options.eps is None):
        raise BenchError("Give --data and --eps. Only a run brings its own.")

    name = model if isinstance(model, str) else type(model.module).__name__
    if run and isinstance(data, str) and run.has_data(data):
        data = None
    source = data.origin if isinstance(data, Inputs) else data
    inputs = open_inputs(_reading(data, options, run)) if isinstance(data, str) else data
    settings = _settings(name, source, inputs, options, run)
    default_seed = run.record.seed if run else 0
    request = make_request(settings, options, default_seed if options.seed is None else options.seed)

    if inputs and isinstance(inputs.x, Pixels):
        at_once = min(settings.shard_size, inputs.x.size, options.limit or inputs.x.size)
        inputs.x.check_memory(at_once, _ATTACK_BYTES)

    opened: AbstractContextManager[Subject]
    if inputs is None:
        assert run is not None
        opened = nullcontext(run.own_subject(options))
    elif run:
        opened = paired(run.network(inputs, options), inputs, options)
    elif isinstance(model, str):
        opened = paired(load_network(model, inputs, options, progress), inputs, options)
    else:
        opened = paired(model, inputs, options)
    with opened as subject:
        if subject.model.unattackable:
            subject, request = _without_embedding_attacks(subject, request, options)
        progress.say(
            f"{', '.join(request.attacks) or 'natural'} on {len(subject.examples)} examples of {subject.data}"
        )
        return assess(subject, request, progress)


def _without_embedding_attacks(
    subject: Subject, request: Request, options: Options
) -> tuple[Subject, Request]:
    """The default attacks are left out with a note. Those that were asked for are refused."""
    others = {name: attack for name, attack in request.attacks.items() if not attack.has_radius}
    if len(others) == len(request.attacks):
        return subject, request
    reason = f"The model's embeddings cannot be attacked: {subject.model.unattackable}."
    if options.attacks or request.sweep:
        raise BenchError(
            f"{reason} Name no attack for its natural accuracy, or a text attack such as textattack:deepwordbug."
        )
    return replace(subject, notes=(*subject.notes, reason)), replace(request, attacks=others)


def _reading(data: str, options: Options, run: TrainedRun | None) -> Settings:
    """How to read the data, which then tells the modality."""
    run_size = run.record.settings.image_size if run else None
    return make_settings(
        data=data,
        model="",
        eps=0,
        input_columns=options.input_columns,
        label_column=options.label_column,
        image_size=run_size if options.image_size is None else options.image_size,
    )


def _settings(
    model: str, data: str | None, inputs: Inputs | None, options: Options, run: TrainedRun | None
) -> Settings:
    base = run.record.settings if run else None
    if base and inputs and base.modality != inputs.modality:
        raise BenchError(f"The run's model is for {base.modality}s, and {data} holds {inputs.modality}s.")
    settings = make_settings(
        base,
        model=None if run else model,
        data=data,
        modality=inputs.modality if inputs else None,
        max_length=options.max_length,
        norm=options.norm,
        eps=options.eps,
        attack_eps=options.eps,
        eps_unit=options.eps_unit,
    )
    settings.refuse_unused(["eps_unit"], stored=True)
    return settings
