"""The commands for encoders."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from infopt.artifact.folder import Artifact
from infopt.calibration.samples import read_texts
from infopt.cli import jobs, options
from infopt.cli.display import Backend, Bars, Device, Encoding, JsonFlag, Rebuild, Threads, print_json
from infopt.errors import UsageError
from infopt.ir.signature import MAIN
from infopt.runtime.encoding.encoder import wrong_task
from infopt.runtime.encoding.inputs import EncoderInputs
from infopt.runtime.loading import load
from infopt.serve.bulk.embeddings import Block, embed_block, run_embedding_job

_SHOWN_CHARACTERS = 100
_FORMS = "One on each line, or rows with a 'text' in JSON, JSON Lines, CSV or TSV."


def embed(
    context: Context,
    model: options.ModelName,
    source: Annotated[Path, Argument(metavar="IN", help=f"The texts. {_FORMS}")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.npy", help="An interrupted job resumes.")],
    prompt_name: Annotated[str | None, Option(help="One of the model's own prompts, to put before each text.")] = None,
    prompt: Annotated[str | None, Option(help="Any other text to put there, such as 'query: '.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the output.")] = False,
    encoding: Encoding = None,
    ray: jobs.Ray = None,
    replicas: jobs.Replicas = None,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Embed a file of texts, as a NumPy array with a row for each."""
    jobs.check_flags(context)
    if output.suffix.lower() != ".npy":
        raise UsageError(f"The output is a NumPy array, so its name must end in .npy, unlike {output}.")
    texts = read_texts(source, encoding)
    artifact = Artifact.open(folder := jobs.artifact(context))
    if (signature := artifact.manifest.signature).task != "embed":
        raise wrong_task(signature.task, "embed")
    inputs = EncoderInputs(artifact.text_files, signature)
    before = inputs.prompt(prompt_name, prompt)
    settings = artifact.manifest.model_dump_json(include={"files", "encoder_text"}) + ascii(before)

    with ExitStack() as stack:

        def results(blocks: list[list[str]]) -> Iterator[Block]:
            if not ray:
                encoder = load(folder, **options.load_options(context)).encoder("embed")
                return (embed_block(encoder, block, before) for block in blocks)
            remote, allocation = jobs.send_to_cluster(folder, context, stack)
            from infopt.serve.ray.embedding import embed_on_ray

            return stack.enter_context(closing(embed_on_ray(remote, allocation, blocks, before)))

        summary = run_embedding_job(texts, output, settings, signature.graphs[MAIN].logits, results, force, Bars())
    inputs.warn_of_cuts(summary.cut, summary.rows - summary.resumed)
    if as_json:
        print_json(summary)
    else:
        print(f"{summary.rows:,} embeddings of {summary.width:,} numbers each are in {output}.")


def rerank(
    context: Context,
    model: options.ModelName,
    query: str,
    source: Annotated[Path, Argument(metavar="IN", help=f"The documents. {_FORMS}")],
    top: Annotated[int | None, Option(min=1, help="Print only so many.")] = None,
    encoding: Encoding = None,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank a file of documents for a query. Each line has a score, the document's index from 0, and its start."""
    documents = read_texts(source, encoding)
    scores = load(options.model_spec(context).artifact(Bars()), **options.load_options(context)).rerank(
        query, documents
    )
    if scores.ndim > 1:
        raise UsageError(
            f"This model gives {scores.shape[1]} scores for a document. Python's `rerank` returns them all."
        )
    ranked = (-scores).argsort(kind="stable")[:top].tolist()
    if as_json:
        print_json([{"index": index, "score": float(scores[index]), "text": documents[index]} for index in ranked])
        return
    for index in ranked:
        start = "".join(each if each.isprintable() else " " for each in documents[index][:_SHOWN_CHARACTERS])
        print(f"{scores[index]:.4f}\t{index}\t{start}")
