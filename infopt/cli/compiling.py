"""The commands that make artifacts and describe them."""

import inspect as python_inspect
import shlex
import shutil
import time
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from infopt.artifact.checksums import CHECKED
from infopt.artifact.folder import RECIPE, REPORT_DATA, REPORT_PAGE, Artifact
from infopt.cli.display import Bars, Device, Encoding, JsonFlag, Threads, print_fields, print_json
from infopt.cli.reporting import print_forecasts, print_report
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Stage
from infopt.compile.pipeline.recipe import DEFAULT_PASSES, Step, installed_passes, resolved_spec, spell
from infopt.compile.report.card import example_command
from infopt.compile.report.contents import CompileReport
from infopt.errors import InfoptError
from infopt.runtime.backend import choose_backend
from infopt.runtime.builds import existing_build
from infopt.support.cache import MAX_CACHE_BYTES, cache_folder
from infopt.support.files import is_gguf
from infopt.support.units import mebibytes


def compile_model(
    model: Annotated[
        str,
        Argument(
            help="A Hub id, a model's or an adapter's folder, a GGUF file, or an artifact to add later passes to."
        ),
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write. [default: NAME-infopt]")] = None,
    passes: Annotated[
        str | None,
        Option(
            metavar="SPEC", help=f"See `infopt passes`. auto searches; none keeps float. [default: {DEFAULT_PASSES}]"
        ),
    ] = None,
    recipe: Annotated[Path | None, Option(help="A YAML or JSON file that lists the passes instead.")] = None,
    revision: Annotated[str | None, Option(help="For a Hub id: a branch, a tag or a commit.")] = None,
    adapter: Annotated[str | None, Option(metavar="LORA", help="A PEFT folder or Hub id to merge in.")] = None,
    backend: Annotated[str, Option(help="tvm, which auto chooses, or ort.")] = "auto",
    device: Device = "cpu",
    arch: Annotated[
        str | None, Option(help="With --device cuda, build for a GPU that need not be here, such as sm_80.")
    ] = None,
    cpu: Annotated[
        list[str] | None,
        Option(metavar="TARGET", help="Also build for this kind of CPU, such as x86-64-v3. Repeatable."),
    ] = None,
    calibration: Annotated[
        str | None, Option(metavar="FILE", help="Text for the passes that learn from data, or hf:DATASET[:CONFIG].")
    ] = None,
    encoding: Encoding = None,
    max_context: Annotated[int | None, Option(help="The most tokens in a sequence. [default: up to 32768]")] = None,
    seed: Annotated[int, Option(help="The same seed gives the same artifact, but for passes with a time budget.")] = 0,
    threads: Threads = None,
    dump_ir: Annotated[Path | None, Option(help="List the program in this folder after each phase.")] = None,
    report: Annotated[bool, Option("--report", help="Measure quality and speed after every pass.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only predict size, memory and speed, from the config.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the output if it is an artifact.")] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile a model into an artifact."""
    start = time.perf_counter()
    from infopt.compile.compiler import Compilation

    compilation = Compilation(
        source=model, passes=passes, recipe=recipe, backend=backend, device=device, arch=arch, calibration=calibration,
        max_context=max_context, seed=seed, threads=threads, dump_ir=dump_ir, trust_remote_code=trust_remote_code,
        revision=revision, adapter=adapter, encoding=encoding, cpu=cpu or (), report=report, progress=Bars(),
    )  # fmt: skip
    if dry_run:
        (print_json if as_json else print_forecasts)(compilation.forecast())
        return
    output = output or Path(
        f"{(Path(model) if is_gguf(model) else Path(model).resolve()).name.removesuffix('.gguf')}-infopt"
    )
    artifact = compilation.compile(output, force)
    outcome = CompileReport.model_validate_json((artifact.folder / REPORT_DATA).read_bytes())
    if as_json:
        print_json(_as_json(artifact) | {"outcome": outcome.model_dump(mode="json")})
    else:
        print_report(outcome)
        command = example_command(artifact.manifest.signature.task, shlex.quote(str(output)))
        ending = [
            ("Report", f"{output / REPORT_PAGE}, with {REPORT_DATA} and {RECIPE} beside it"),
            ("Took", f"{time.perf_counter() - start:.1f} s"),
            ("Try", command + f" --device {device}" * (device != "cpu")),
        ]
        print_fields(_summary(artifact) + ending)


def inspect(folder: Annotated[Path, Argument(metavar="DIR", help="An artifact.")], as_json: JsonFlag = False) -> None:
    """Check an artifact's files, and say what it is and how it was made."""
    artifact = Artifact.open(folder)
    if as_json:
        print_json(_as_json(artifact))
        return
    manifest = artifact.manifest
    records = [(f"Pass {each.name}", _pairs(each.record)) for each in manifest.report.passes]
    versions = _pairs({"format": manifest.format_version} | manifest.versions)
    print_fields([*_summary(artifact), *records, ("Generation", _pairs(manifest.generation)), ("Versions", versions)])


def passes(as_json: JsonFlag = False) -> None:
    """List the installed passes and their options, in the order that they run."""
    kinds = installed_passes()
    if as_json:
        print_json([{"name": k.name, "stage": k.stage.name.lower(), "schema": k.model_json_schema()} for k in kinds])
        return
    rows = []
    listed_kinds: list[type[Step]] = [Auto, *kinds]
    for kind in listed_kinds:
        summary = (python_inspect.getdoc(kind) or "").partition("\n")[0]
        stage = "search" if kind is Auto else "always on" if kind.stage == Stage.FUSION else kind.stage.name.lower()
        rows.append((kind.name, f"{summary} [{stage}]"))
        for name, option in kind.fields_by_name().items():
            choices = get_args(option.annotation) if get_origin(option.annotation) is Literal else ()
            listed = f" One of {', '.join(map(str, choices))}." if len(choices) > 1 else ""
            default = "" if option.is_required() else spell(option.default)
            rows.append((f"  {name}={default}", f"{' '.join((option.description or '').split())}{listed}"))
    print_fields(rows)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete what is there.")] = False, as_json: JsonFlag = False
) -> None:
    """Say what infopt has cached. All of it can be made again."""
    folders = {name: cache_folder() / name for name in ("results", "builds", "models")}
    if clear:
        for folder in filter(Path.is_dir, [*folders.values(), cache_folder() / CHECKED]):
            shutil.rmtree(folder)
    sizes = {name: sum(x.stat().st_size for x in folder.rglob("*") if x.is_file()) for name, folder in folders.items()}
    if as_json:
        print_json({"folder": str(cache_folder()), "bytes": sizes})
    else:
        results = f"{mebibytes(sizes['results'])} of at most {mebibytes(MAX_CACHE_BYTES)}"
        others = [(name.title(), mebibytes(sizes[name])) for name in ("builds", "models")]
        print_fields([("Folder", str(cache_folder())), ("Results", results), *others])


def _summary(artifact: Artifact) -> list[tuple[str, str]]:
    manifest, report = artifact.manifest, artifact.manifest.report
    formats = ", ".join(f"{mebibytes(size)} {name}" for name, size in report.bytes_by_format.items() if size >= 2**16)
    source = f"{manifest.source.model_type}, {report.parameters / 1e6:,.1f}M parameters"
    return [
        ("Artifact", str(artifact.folder)),
        ("Source", f"{manifest.source.name or 'a model in memory'} ({source})"),
        *([("Adapter", manifest.source.adapter)] if manifest.source.adapter else []),
        ("Passes", resolved_spec(report.passes)),
        ("Weights", formats or mebibytes(sum(report.bytes_by_format.values()))),
        ("Context", f"{manifest.signature.max_context:,} tokens"),
        ("Backend", f"{manifest.backend} (built: {', '.join(artifact.build_labels) or 'nothing'})"),
        ("Kernels", _kernels(artifact)),
    ]


def _kernels(artifact: Artifact) -> str:
    """Those that loading it on this machine's CPU would run."""
    try:
        build = existing_build(artifact, choose_backend(artifact.manifest.backend, "cpu"))
    except InfoptError as error:
        return f"none. {error}"
    return build.backend.kernels(build.folder) if build else "none yet: no build fits this CPU and this infopt"


def _as_json(artifact: Artifact) -> dict[str, Any]:
    return {
        "folder": str(artifact.folder),
        "builds": artifact.build_labels,
        "kernels": _kernels(artifact),
        **artifact.manifest.model_dump(mode="json"),
    }


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key} {text}" for key, value in fields.items() if (text := spell(value)))
