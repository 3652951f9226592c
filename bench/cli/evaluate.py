"""`bench eval`."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from bench.errors import BenchError

_ABOUT_DATA = {"data", "input_columns", "label_column"}


def evaluate(
    model: Annotated[str, typer.Option(help="A run's folder, FILE.py:FUNCTION, or a Hub id.")],
    weights: Annotated[str | None, typer.Option(help="Safetensors or a state dict, for FUNCTION.")] = None,
    data: Annotated[str | None, typer.Option(help="A name, a path or a Hub id. Default: the run's.")] = None,
    eps: Annotated[str | None, typer.Option(help="The radius, such as 8/255. Default: the run's.")] = None,
    norm: Annotated[str | None, typer.Option(help="linf or l2. Default: linf, or the run's.")] = None,
    attack: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: the standard ones.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use a sample of this many examples.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON row.")] = False,
    save: Annotated[Path | None, typer.Option(help="Save the adversarial examples to this .npz.")] = None,
    sheet: Annotated[Path | None, typer.Option(help="Draw some of them to this .png or .pdf.")] = None,
    sweep: Annotated[str | None, typer.Option(help="More radii, as in 2/255,4/255,16/255.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw accuracy against ε to this file.")] = None,
    classes: Annotated[str | None, typer.Option(help="The model's outputs in order: cat,dog.")] = None,
    input_column: Annotated[list[str] | None, typer.Option(help="Of images or texts; two for pairs.")] = None,
    label_column: Annotated[str | None, typer.Option(help="The column of classes.")] = None,
    image_size: Annotated[int | None, typer.Option(help="Resize and crop image files to this side.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Cut texts at this many tokens.")] = None,
    eps_unit: Annotated[str | None, typer.Option(help="For text: absolute, or rms.")] = None,
    plugin: Annotated[list[Path] | None, typer.Option(help="A Python file with attacks.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the attacks. Default: 0, or the run's.")] = None,
) -> None:
    """Attack and audit any classifier."""
    from bench._util.progress import Progress
    from bench.loading.table_files import Table
    from bench.plugins.files import describe
    from bench.standalone import named
    from bench.standalone.assessment import TEXT_ATTACKS, assess, make_request, make_settings

    progress = Progress(visible=True)
    with ExitStack() as stack:
        # Whatever the user's code prints must not end up in the result.
        stack.enter_context(redirect_stdout(sys.stderr))
        if (run := named.find_run(model)) is None:
            named.check_model_name(model, weights)
            if data is None or eps is None:
                raise BenchError("Give --data and --eps. Only a run brings its own.")
        elif weights or classes:
            raise BenchError("A run brings its own weights and classes. Leave out --weights and --classes.")
        elif eps is None and {norm, eps_unit} - {
            None,
            run.record.settings.norm,
            run.record.settings.eps_unit,
        }:
            raise BenchError("The run's ε is for its own norm and unit. Give --eps as well.")

        base, test = run.record.settings if run else None, None
        if not (run and run.has_data(data)):
            reading = make_settings(
                data=data,
                model=model,
                eps=0,
                input_columns=input_column or None,
                label_column=label_column,
                image_size=image_size or (base.image_size if base else None),
                max_length=max_length,
            )
            test = named.open_test_data(reading)
            modality = "text" if isinstance(test, Table) else "image"
            if base and base.modality != modality:
                raise BenchError(f"The run's model is for {base.modality}s, and {data} holds {modality}s.")
            usual = TEXT_ATTACKS if modality == "text" else None
            base = (
                base.model_copy(update=reading.model_dump(include=_ABOUT_DATA))
                if base
                else make_settings(reading, modality=modality, attacks=usual)
            )
        settings = make_settings(base, eps=eps, attack_eps=eps, norm=norm, eps_unit=eps_unit)

        seed = (run.record.seed if run else 0) if seed is None else seed
        files = {"save": save, "sheet": sheet, "plot": plot}
        if save and weights and save.resolve() == Path(weights).resolve():
            raise BenchError(f"--save would overwrite the weights in {weights}. Choose another file.")
        request = make_request(settings, attack or (), plugin or (), seed, _listed(sweep), files)
        if test is None:
            assert run is not None
            subject = named.own_test_subject(run, limit)
        else:
            subject = stack.enter_context(
                named.named_subject(settings, test, run, weights, _listed(classes), limit, progress)
            )
        progress.say(f"{', '.join(request.attacks)} on {len(subject.examples)} examples of {subject.data}")
        try:
            result = assess(subject, request, progress)
        except Exception as error:
            raise BenchError(describe(error)) from error
    print(json.dumps(result.row()) if as_json else result)


def _listed(option: str | None) -> list[str]:
    return [each.strip() for each in option.split(",")] if option else []
