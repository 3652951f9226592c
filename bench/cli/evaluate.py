"""`bench eval`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from bench.errors import BenchError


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
    classes: Annotated[str | None, typer.Option(help="The outputs in order: cat,dog or a file.")] = None,
    input_column: Annotated[list[str] | None, typer.Option(help="Of images or texts; two for pairs.")] = None,
    label_column: Annotated[str | None, typer.Option(help="The column of classes.")] = None,
    image_size: Annotated[int | None, typer.Option(help="Resize and crop image files to this side.")] = None,
    max_length: Annotated[
        int | None, typer.Option(help="Cut texts here, and not at the model's limit.")
    ] = None,
    eps_unit: Annotated[str | None, typer.Option(help="For text: absolute, or rms.")] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(help="A file with attacks, or the run's defence.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="ATTACK.FIELD=VALUE", help="Change an attack's field."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the attacks. Default: 0, or the run's.")] = None,
) -> None:
    """Attack and audit any classifier."""
    from bench._util.progress import Progress
    from bench.plugins.files import describe
    from bench.runs.plan import parse_assignments
    from bench.standalone import front
    from bench.standalone.options import Options, class_list

    options = Options(
        eps=eps,
        norm=norm,
        eps_unit=eps_unit,
        max_length=max_length,
        attacks=attack or (),
        plugins=plugin or (),
        limit=limit,
        classes=class_list(_listed(classes) if "," in (classes or "") else classes),
        sweep=_listed(sweep),
        save=save,
        sheet=sheet,
        plot=plot,
        seed=seed,
        overrides=parse_assignments(assignments or ()),
        weights=weights,
        input_columns=input_column or None,
        label_column=label_column,
        image_size=image_size,
    )
    try:
        # Whatever the user's code prints must not end up in the result.
        with redirect_stdout(sys.stderr):
            result = front.evaluate(model, data, options, Progress(visible=True))
    except Exception as error:
        raise BenchError(describe(error)) from error
    print(json.dumps(result.row()) if as_json else result)


def _listed(option: str | None) -> list[str]:
    return [each.strip() for each in option.split(",")] if option else []
