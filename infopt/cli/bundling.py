"""The command that makes a bundle."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from infopt.artifact.manifest import Manifest
from infopt.cli.display import Bars, Device, Folder, JsonFlag, print_fields, print_json
from infopt.compile.bundle import MODEL, write_bundle
from infopt.compile.report.card import example_command
from infopt.support.files import user_path
from infopt.support.units import mebibytes


def bundle(
    folder: Folder,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    cpu: Annotated[
        list[str] | None,
        Option(
            metavar="TARGET",
            help="A CPU to build for, such as x86-64-v3, x86-64-v4-vnni or armv8-dotprod. May be repeated. "
            "[default: the common ones of this machine's architecture]",
        ),
    ] = None,
    device: Device = "cpu",
    arch: Annotated[str | None, Option(help="With --device cuda, the GPU to build for, such as sm_90.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it is a bundle.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a folder that runs and serves an artifact without torch or a compiler."""
    record = write_bundle(folder, output, cpus=cpu or (), device=device, arch=arch, force=force, progress=Bars())
    output = user_path(output)
    sizes = {"model": 0, "runtime": 0}
    for name in record.files:
        sizes["model" if name.startswith(f"{MODEL}/") else "runtime"] += (output / name).stat().st_size
    if as_json:
        print_json({"folder": str(output.resolve()), "bytes": sizes} | record.model_dump(exclude={"files"}))
        return
    task = Manifest.read(output / MODEL).signature.task
    print_fields(
        [
            ("Bundle", f"{output.resolve()}, for {record.architecture}"),
            ("Builds", ", ".join(record.builds)),
            ("Size", ", ".join(f"{mebibytes(size)} of {name}" for name, size in sizes.items())),
            ("Set up", shlex.join(["pip", "install", "-r", str(output / "requirements.txt")])),
            ("Try", example_command(task, shlex.quote(str(output)), is_bundle=True)),
        ]
    )
