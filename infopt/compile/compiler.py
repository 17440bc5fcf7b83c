"""The whole compilation, in order: check the request, capture, run the passes, write the artifact, build."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from infopt.artifact.card import write_card
from infopt.artifact.folder import RECIPE, Artifact, checked_destination
from infopt.artifact.manifest import MANIFEST, PassReport, Source
from infopt.artifact.programs import read_program
from infopt.artifact.staging import staged
from infopt.calibration.context import Context
from infopt.calibration.data import Calibration
from infopt.compile.auto.deadline import Deadline
from infopt.compile.auto.ladders import EncoderDecoderSearch, EncoderSearch
from infopt.compile.auto.search import Search
from infopt.compile.forecast import Forecast, auto_range, forecast
from infopt.compile.needs import ExtraSteps, needs
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.recipe import DEFAULT_PASSES, Passes, read_recipe, recipe_text, resolve
from infopt.compile.pipeline.run import Dump, Run, check_passes, run_passes
from infopt.compile.report.card import card_text
from infopt.compile.report.contents import CompileReport
from infopt.compile.report.encoders import EncoderEvaluator, warn_if_low
from infopt.compile.report.gathering import measured_report, plain_report
from infopt.compile.report.page import write_report
from infopt.compile.report.quality import COMPILED_KL, compiled_kl, graph_kl, is_lossy, warn_if_large
from infopt.compile.temporary import temporary_model, without_notices
from infopt.compile.writer import Contents, write_artifact
from infopt.errors import DeviceError, UsageError
from infopt.ir import Program, QuantizedWeight
from infopt.ir.reencoding import widen
from infopt.measure.evaluator import Evaluator
from infopt.runtime.backend import Sample, choose_backend
from infopt.runtime.loading import model_to_save, open_model
from infopt.runtime.model import Model
from infopt.support.cache import ResultCache
from infopt.support.cpus import choose_threads
from infopt.support.files import PathLike, user_path
from infopt.support.progress import Progress
from infopt.support.resources import Download, Needs, require_resources
from infopt.support.torch_threads import torch_threads

if TYPE_CHECKING:
    from infopt.capture.sources.checkpoint import Checkpoint

_log = logging.getLogger("infopt")

_NO_DRY_RUN = "A dry run predicts the speed of a decoder alone, and this model has an encoder. Use --report instead."


def optimize(
    source: Any,
    passes: Passes | None = None,
    *,
    recipe: PathLike | None = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    backend: str = "auto",
    device: str = "cpu",
    arch: str | None = None,
    cpu: Sequence[str] = (),
    calibration: Any = None,
    encoding: str | None = None,
    tokenizer: Any = None,
    max_context: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    dump_ir: PathLike | None = None,
    report: bool = False,
    trust_remote_code: bool = False,
) -> Model:
    """Compile a model. `save` the result to keep it.

    Args:
        source: A Hub id, a model's or an adapter's folder, a GGUF file, a loaded transformers or PEFT model (which is
            left unchanged), or an artifact's folder, to which passes of later stages are added.
        passes: A SPEC such as "quantize:bits=4", or a list of SPECs and `infopt.passes` objects. The default is
            "quantize:bits=8", or "none" for a source whose own integers can be kept. "none" keeps the weights as they
            are, and "auto:max-kl=0.05" searches.
        recipe: A YAML or JSON file that lists the passes instead.
        revision: For a Hub id, a branch, a tag or a commit. The artifact records the commit.
        adapter: The folder or Hub id of a LoRA adapter, to merge into the source.
        backend: "tvm", which "auto" chooses, or "ort".
        device: "cpu" or "cuda".
        arch: With "cuda", a GPU to build for, such as "sm_80". None need be present, and the result can only be saved.
        cpu: CPU targets to build for as well as this machine, such as "x86-64-v3".
        calibration: Text for the passes that learn from data: a file, "hf:DATASET[:CONFIG]", or an iterable of
            strings, chats or token ids.
        encoding: That of the calibration file, such as "cp1252". The default is to detect it.
        tokenizer: A transformers tokenizer, or where to load one, if the source has none.
        max_context: The most tokens in a sequence. The default is the model's own limit, up to 32,768.
        dump_ir: A folder in which to list the program after each phase.
        report: Measure quality and speed after every pass, for the report that is saved with the model.
        trust_remote_code: Run the Python code that the model's repository brings.
    """
    return Compilation(**locals()).model()


@dataclass(kw_only=True)
class Compilation:
    """A request to compile, with the arguments of `optimize`. Whatever can be checked without the model is, at once."""

    source: Any
    passes: Passes | None = None
    recipe: PathLike | None = None
    revision: str | None = None
    adapter: PathLike | None = None
    backend: str = "auto"
    device: str = "cpu"
    arch: str | None = None
    cpu: Sequence[str] = ()
    calibration: Any = None
    encoding: str | None = None
    tokenizer: Any = None
    max_context: int | None = None
    seed: int = 0
    threads: int | None = None
    dump_ir: PathLike | None = None
    report: bool = False
    trust_remote_code: bool = False
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        if self.passes is not None and self.recipe is not None:
            raise UsageError("Give either passes or a recipe, not both.")
        for name, value, least in (("max_context", self.max_context, 2), ("seed", self.seed, 0)):
            if value is not None and (not isinstance(value, int) or value < least):
                raise UsageError(f"{name} must be a whole number of {least} or more, not {value!r}.")
        if self.revision is not None and (self._is_artifact or not isinstance(self.source, str | Path)):
            raise UsageError("A revision is a branch, tag or commit on the Hub, so the source must be a Hub id.")
        if self.adapter is not None and self._is_artifact:
            raise UsageError("An adapter is merged before quantization, so give its base model, and not an artifact.")
        named = DEFAULT_PASSES if self.passes is None else self.passes
        steps, holds_out = read_recipe(self.recipe) if self.recipe else (resolve(named), False)
        self._passes = [each for each in steps if isinstance(each, Pass)]
        self._auto = next((each for each in steps if isinstance(each, Auto)), None)
        if self.arch and (self._auto or self.report):
            raise UsageError("A search or a report runs the model, which one built for another machine cannot do.")
        self._threads = choose_threads(self.threads)
        try:
            self._backend = choose_backend(self.backend, self.device, self.arch, self.cpu)
        except DeviceError as error:
            if self.arch or self.device != "cuda":
                raise
            raise DeviceError(f"{error} To build for another machine, name its GPU, as in --arch sm_80.") from error
        self._backend.require_build_tools()
        self._calibration = Calibration(self.calibration, holds_out or self._auto is not None, self.encoding)

    def model(self) -> Model:
        return temporary_model(self.write, model_to_save if self.arch else open_model, self._backend, self._threads)

    def compile(self, path: PathLike, force: bool) -> Artifact:
        destination = checked_destination(path, force)
        if self.dump_ir and Path(self.dump_ir).resolve().is_relative_to(destination.resolve()):
            raise UsageError("The folder for IR dumps must lie outside the output folder.")
        with staged(destination) as folder:
            artifact = self.write(folder)
            checked_destination(path, force)  # Minutes may have passed.
        return replace(artifact, folder=destination.resolve())

    def forecast(self) -> list[Forecast]:
        """What compiling would give. Of a source model it reads only the config."""
        with self.progress.working("Tracing the config"):
            from infopt.capture.weightless import weightless_program

            if self._is_artifact:
                start = _reopen(Artifact.open(self.source), self._passes, self.max_context)
            else:
                config = (found := self._find_source()).config
                if getattr(found, "has_encoder", False):
                    raise UsageError(_NO_DRY_RUN)
                if getattr(found, "is_quantized", False) and not self._needs_floats:
                    raise UsageError("A dry run of a quantized source needs --passes that quantize it again.")
                program = weightless_program(config, self.max_context, self.trust_remote_code)
                start = Contents(program, Source(name=str(self.source), model_type=config.model_type))
        if start.program.is_encoder or start.program.encoder:
            raise UsageError(_NO_DRY_RUN)
        self._backend.require_kernels(start.program)
        compile_program = None if self.arch else self._context(start).compile
        with self.progress.working("Fitting the cost model"):
            return forecast(
                start.program, self._recipes(start.passes), self._backend, self._extra_steps, compile_program
            )

    def write(self, folder: Path) -> Artifact:
        dump, deadline = Dump(self.dump_ir), Deadline(self.progress, self._auto.minutes) if self._auto else None
        # Passes take gradients and compute in float32, whatever modes the caller is in.
        float32 = torch.autocast("cpu", enabled=False)
        with torch_threads(self._threads), torch.inference_mode(False), float32, torch.no_grad():
            start = self._starting_point(folder)
            self._backend.require_kernels(start.program)
            self._calibration.check(start.program)
            dump("capture", start.program)
            run, report = self._rewrite(start, deadline, dump)
            contents = replace(start, program=run.program, passes=run.reports, seed=self.seed)
            artifact = write_artifact(contents, self._backend, folder, self._sample(start), self.progress, dump)
            if is_lossy(run.reports[len(start.passes) :]):
                measure = self._with_agreement if run.program.is_encoder else self._with_quality
                artifact, report = measure(artifact, start, run, report)
        write_report(report, folder)
        write_card(card_text(artifact.manifest, report), folder)
        settings = f"--seed {self.seed} --max-context {run.program.max_context} --threads {self._threads}"
        recipe = recipe_text(run.reports[len(start.passes) :], self._calibration.holds_out, settings)
        (folder / RECIPE).write_text(recipe, encoding="utf-8")
        if self._calibration.is_unused:
            _log.warning("None of these passes learns from data, so the calibration data was not used.")
        return artifact

    def _rewrite(self, start: Contents, deadline: Deadline | None, dump: Dump) -> tuple[Run, CompileReport]:
        context, name = self._context(start), start.source.name or f"A {start.source.model_type} model"
        before = Run(start.program, start.passes, {} if self.report else None)
        check_passes(self._passes, start.program)
        for each in self._passes:
            each.check_source(start.source)
        for caveat in filter(None, (each.caveat(start.program) for each in self._passes)):
            _log.warning(caveat)
        if start.program.is_encoder:
            return self._rewrite_encoder(start, name, before, context, deadline, dump)
        if self._auto and self._auto.min_agreement:
            raise UsageError("min_agreement is a budget for encoders. For a model that generates, give max_kl.")
        if self._auto and deadline:
            evaluator = self._evaluator(start, context)
            if start.program.encoder:
                run = (search := EncoderDecoderSearch(self._auto, before, context, deadline, evaluator)).run(
                    self._passes
                )
                dump(Auto.name, run.program)
                report = measured_report(name, before, run, evaluator, {}, None)
                return run, report.model_copy(update={"tried": search.tried})
            found = Search(self._auto, self._passes, before, context, evaluator, deadline).run()
            dump(Auto.name, found.run.program)
            return found.run, measured_report(name, before, found.run, evaluator, found.measurements, found.findings)
        run = run_passes(self._passes, context, dump, before)
        if self.report:
            return run, measured_report(name, before, run, self._evaluator(start, context), {}, None)
        return run, plain_report(name, before, run)

    def _rewrite_encoder(
        self, start: Contents, name: str, before: Run, context: Context, deadline: Deadline | None, dump: Dump
    ) -> tuple[Run, CompileReport]:
        if not (self._auto or self.report):
            return (run := run_passes(self._passes, context, dump, before)), plain_report(name, before, run)
        evaluator = EncoderEvaluator(
            start.program, start.text, self._calibration.encoder_texts()[1] if self._auto else ()
        )
        if self._auto and deadline:
            run = (search := EncoderSearch(self._auto, before, context, deadline, evaluator)).run(self._passes)
            dump(Auto.name, run.program)
            report = plain_report(name, before, run).model_copy(update={"tried": search.tried})
        else:
            report = plain_report(name, before, run := run_passes(self._passes, context, dump, before))
        with self.progress.working("Measuring speed and quality"):
            return run, evaluator.with_rows(report, before, run, context.compile)

    def _with_agreement(
        self, artifact: Artifact, start: Contents, run: Run, report: CompileReport
    ) -> tuple[Artifact, CompileReport]:
        """As `_with_quality`, for an encoder."""
        if (mean := report.rows[-1].agreement) is None:
            with self.progress.working(f"Measuring the {report.measure}"):
                mean = EncoderEvaluator(start.program, start.text).agreement(self._open(artifact)).mean
        if not self._auto:
            warn_if_low(str(report.measure), mean)
        (manifest := artifact.manifest.with_record(agreement=round(mean, 5))).write(artifact.folder)
        return replace(artifact, manifest=manifest), report.with_last_row(agreement=mean)

    def _with_quality(
        self, artifact: Artifact, start: Contents, run: Run, report: CompileReport
    ) -> tuple[Artifact, CompileReport]:
        """Puts the result's KL divergence in the report and the manifest. A search or a full report has measured it."""
        kl = report.rows[-1].kl
        if kl is None:
            with self.progress.working("Measuring the KL divergence"):
                if self.arch:
                    kl = graph_kl(start.program, run.program, start.text)
                    report = report.with_last_row(graph_kl=kl)
                elif found := compiled_kl(start.program, self._open(artifact), start.text):
                    kl, report = found[0], report.with_last_row(kl=found[0], kl_error=found[1])
                else:
                    return artifact, report
        if not (self._auto and self._auto.max_kl):  # Whoever sets a budget has chosen the loss.
            warn_if_large(kl, start.passes, run.reports[len(start.passes) :])
        manifest = artifact.manifest.with_record(**{COMPILED_KL: float(f"{kl:.3g}")})
        manifest.write(artifact.folder)
        return replace(artifact, manifest=manifest), report

    def _open(self, artifact: Artifact) -> Model:
        with without_notices():
            return open_model(artifact, self._backend, self._threads)

    def _evaluator(self, start: Contents, context: Context) -> Evaluator:
        held_out = self._calibration.held_out(start.text, context, self._backend.label)
        return Evaluator(context, held_out, f"{self._backend.label} with {self._threads} threads")

    @property
    def _is_artifact(self) -> bool:
        return isinstance(self.source, str | Path) and (user_path(self.source) / MANIFEST).is_file()

    def _sample(self, start: Contents) -> Sample:
        return partial(self._calibration.at_hand, start.text, start.program, self.seed)

    @property
    def _extra_steps(self) -> ExtraSteps:
        return ExtraSteps(self._calibration.approximate_tokens, measures=bool(self._auto or self.report))

    def _recipes(self, done: list[PassReport]) -> list[list[Pass]]:
        """The passes that will run, or several lists that span what a search may choose."""
        return auto_range(self._auto, self._passes) if self._auto and _is_open(done) else [self._passes]

    @property
    def _needs_floats(self) -> bool:
        """Whether what was asked for, and not just the default, changes the weights."""
        is_given = self.passes is not None or self.recipe is not None
        return is_given and bool(self._auto or any(each.stage <= Stage.QUANTIZE for each in self._passes))

    def _find_source(self) -> Any:
        from infopt.capture.sources.adapters import Adapter
        from infopt.capture.sources.loading import find_source

        adapter = None if self.adapter is None else Adapter.find(os.fspath(self.adapter))
        return find_source(self.source, self.revision, self.trust_remote_code, adapter)

    def _settle_integers(self, start: Contents) -> None:
        """Those of a quantized source are kept by default, and widened for passes that need floats."""
        weights = start.program.weights.values()
        integers = sum(prod(weight.shape) for weight in weights if isinstance(weight, QuantizedWeight))
        if not integers or not _is_open(start.passes):
            return
        if self._needs_floats:
            _log.warning("The source is already quantized, so these passes add their loss to its own.")
            with self.progress.working("Widening the weights"):
                widen(start.program)
        elif self.passes is None and self.recipe is None and 2 * integers > sum(prod(x.shape) for x in weights):
            self._passes = []  # Otherwise most weights were widened, and the default rounds those.

    def _starting_point(self, folder: Path) -> Contents:
        with self.progress.working("Loading the model"):
            from infopt.capture import capture
            from infopt.capture.encoder import capture_encoder
            from infopt.capture.encoder_decoder import capture_encoder_decoder
            from infopt.capture.sources.checkpoint import Checkpoint
            from infopt.capture.sources.loading import Adapted, load_source, share_digest
            from infopt.capture.sources.tokenizer import text_files

            if self._is_artifact:
                start = _reopen(Artifact.open(self.source), self._passes, self.max_context)
                self._settle_integers(start)
                self._require(needs(start.program, 1, self._recipes(start.passes), self._extra_steps), folder)
                text = text_files(self.tokenizer, self.trust_remote_code) if self.tokenizer else start.text
                return replace(start, text=text)
            base = found.base if isinstance(found := self._find_source(), Adapted) else found
            is_previewed = isinstance(base, Checkpoint) and not base.has_encoder and self._preview(base, folder)
            loaded = load_source(found, self.tokenizer, self.trust_remote_code)
        if loaded.encoder:
            program = capture_encoder(loaded.model, loaded.encoder, self.max_context, self.progress)
        elif loaded.has_two_halves:
            program = capture_encoder_decoder(loaded.model, self.max_context, loaded.text_limit, self.progress)
        else:
            program = capture(loaded.model, self.max_context, self.progress)
        share_digest(program, loaded)
        self._settle_integers(start := Contents(program, loaded.source, loaded.text, loaded.generation))
        if not is_previewed:
            self._require(needs(program, 1, self._recipes([]), self._extra_steps), folder)
        return start

    def _preview(self, checkpoint: "Checkpoint", folder: Path) -> bool:
        """Refuses what is unsupported or too large before its weights are fetched, and says if it could tell."""
        from infopt.capture.weightless import first_layers

        with without_notices():
            preview = first_layers(checkpoint, self.max_context)
        if preview:
            self._backend.require_kernels(preview[0])
        needed = Needs()  # The config of a quantized checkpoint does not say what its weights will take.
        if preview and not checkpoint.is_quantized:
            needed = needs(*preview, self._recipes([]), self._extra_steps)
        self._require(needed, folder, checkpoint.download())
        return needed != Needs()

    def _require(self, needed: Needs, folder: Path, download: Download | None = None) -> None:
        require_resources(needed, folder, download)
        if needed != Needs():
            seconds = 60 * self._auto.minutes if self._auto else needed.seconds
            self.progress.say(replace(needed, seconds=seconds).summary(download))

    def _context(self, start: Contents) -> Context:
        backend = choose_backend(self.backend, "cpu" if self.arch else self.device)  # For this machine alone.

        def compile_program(program: Program) -> Model:
            def write(folder: Path) -> Artifact:
                contents = replace(start, program=program)
                return write_artifact(contents, backend, folder, self._sample(start), Progress(), Dump())

            with without_notices():
                return temporary_model(write, open_model, backend, self._threads)

        def calibrate() -> list[list[int]]:
            return self._calibration.sequences(start.text, context, backend.label)

        prompts = partial(self._calibration.prompts, start.text, start.program)
        given = (start.program, self.seed, ResultCache(), self.progress, compile_program, calibrate, prompts)
        context = Context(*given, start.source)
        return context


def _is_open(done: list[PassReport]) -> bool:
    """Whether passes that change the weights may still follow these."""
    return not any(Stage[each.stage] >= Stage.QUANTIZE for each in done)


def _reopen(artifact: Artifact, passes: list[Pass], max_context: int | None) -> Contents:
    manifest, program = artifact.manifest, read_program(artifact.folder)
    for done in manifest.report.passes:
        for new in passes:
            is_another_drafter = new.stage == Stage[done.stage] == Stage.DRAFTING and new.name != done.name
            if new.stage <= Stage[done.stage] < Stage.FUSION and not is_another_drafter:
                raise UsageError(
                    f"{artifact.folder} has been through '{done.name}', and '{new.name}' is not of a later stage. "
                    "Compile the source model with both, or pass 'none' to add nothing."
                )
    if max_context and max_context > program.max_context:
        raise UsageError(f"max_context is {max_context}, but the artifact was compiled for {program.max_context}.")
    program.max_context = max_context or program.max_context
    return Contents(program, manifest.source, artifact.text_files, manifest.generation, manifest.report.passes)
