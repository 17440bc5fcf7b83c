"""A compiled model."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, overload

from infopt.errors import UsageError
from infopt.runtime.decoding.replies.pieces import Piece
from infopt.runtime.engine import Engine, texts
from infopt.runtime.executor import Floats
from infopt.runtime.generation import Generation
from infopt.runtime.inputs import Prompt
from infopt.runtime.search import Search, SearchResult, run_searches, searches, split_strategy
from infopt.support.files import PathLike


class Model:
    """Made by `infopt.optimize` or `infopt.load`. Threads may share one: their requests are stepped together.

    The keyword arguments of the generating methods are the fields of `GenerationOptions`.
    """

    def __init__(self, engine: Engine, threads: int) -> None:
        self.engine, self.threads = engine, threads
        self.backend, self.device = engine.build.backend.name, engine.build.backend.device
        self._artifact, self._executor, self._spare_slot = engine.artifact, engine.executor, engine.spare_slot

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self.engine.inputs.max_context

    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: None = None, **options: Any
    ) -> Generation: ...
    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: int, **options: Any
    ) -> list[Generation]: ...
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: int | None = None, **options: Any
    ) -> Generation | list[Generation]:
        """With `n`, a list of so many samples, for which the prompt is read once, or of the best beams."""
        results = self.generate_batch([prompt], max_new_tokens, n=1 if n is None else n, **options)
        return results[0] if n is None else results

    def generate_batch(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, *, n: int = 1, **options: Any
    ) -> list[Generation]:
        """The results of `generate` for each prompt, in order, computed several at a time. Each has `n` in a row."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise UsageError("generate_batch takes a list of prompts. For one, use generate.")
        options["max_new_tokens"] = max_new_tokens
        if "strategy" in options:
            raise UsageError("A strategy is for `search`, as in model.search(prompt, strategy='vote').")
        if (beams := searches(self.engine, prompts, n, options)) is None:
            return self.engine.run(self.engine.inputs.requests(prompts, n, options))
        run_searches(self.engine, beams)
        return [each.candidate() for search in beams for each in search.best(n)]

    def search(
        self, prompt: Prompt, strategy: str = "vote", *, max_new_tokens: int | None = None, **options: Any
    ) -> SearchResult:
        """Make several attempts together, and choose one: by "vote", or the "best", the "first", or by "mbr" or "beam".

        Besides those of `generate`, the options are the strategy's fields, such as `n` and `answer`.
        """
        chosen, rest = split_strategy(options | {"strategy": strategy, "max_new_tokens": max_new_tokens})
        run_searches(self.engine, [found := Search(self.engine, chosen, prompt, rest, object())])
        return found.result()

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The text of `generate` as it is made, in pieces of whole characters. With beams it all comes at the end."""
        return texts(self.stream_reply(prompt, max_new_tokens, **options))

    def stream_reply(
        self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any
    ) -> Generator[Piece, None, None]:
        """As `stream`, with the reasoning and the tool calls too. Each piece has a `kind` and a `text`."""
        self.engine.inputs.require_tokenizer("Streaming")
        options["max_new_tokens"] = max_new_tokens
        if found := searches(self.engine, [prompt], 1, options):
            return self._searched_pieces(found[0])
        return self.engine.stream_reply(self.engine.request(prompt, **options))

    def _searched_pieces(self, search: Search) -> Generator[Piece, None, None]:
        run_searches(self.engine, [search])
        yield from search.ranked[0].branch.output

    def logits(self, token_ids: Sequence[int], last: int | None = None, adapter: str | None = None) -> Floats:
        """`[tokens, vocabulary]`: after each token, or each of the `last` ones, the logits of the next.

        After `sparsify`, every token but the first is computed as a generated one is.
        """
        return self.engine.logits(token_ids, last, adapter)

    def reset(self) -> None:
        """Forget the cached prefixes and whatever the drafters have learned, and free their memory."""
        self.engine.reset()

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write the artifact to a folder. `force` replaces an artifact that is there, but never anything else."""
        if self.engine.inputs.adapters:
            raise UsageError(f"A model with adapters cannot be saved. Its artifact is {self.engine.artifact.folder}.")
        build = self.engine.build
        self.engine.artifact.copy_to(path, force, build.folder, build.backend.label)
