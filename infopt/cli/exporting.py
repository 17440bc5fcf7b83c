"""The command that exports an artifact."""

from pathlib import Path
from typing import Annotated

from typer import Option

import infopt
from infopt.cli.display import Bars, Folder, JsonFlag, print_fields, print_json
from infopt.support.units import mebibytes


def export(
    folder: Folder,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write. An earlier export is replaced.")],
    form: Annotated[
        str, Option("--format", help="genai (ONNX Runtime GenAI), standard (any runtime) or web (transformers.js).")
    ] = "genai",
    force: Annotated[bool, Option("--force", help="Replace an earlier export even if it has been edited.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write an artifact as ONNX files that run without infopt."""
    with Bars().working("Exporting"):
        notes = infopt.export(folder, output, format=form, force=force)
    output = output.expanduser().resolve()
    sizes = {x.relative_to(output).as_posix(): x.stat().st_size for x in sorted(output.rglob("*")) if x.is_file()}
    if as_json:
        print_json({"folder": str(output), "format": form, "bytes": sizes, "notes": notes})
    else:
        files = [("Files", ", ".join(sizes)), ("Size", mebibytes(sum(sizes.values())))]
        print_fields([("Export", str(output)), ("Format", form), *files])
