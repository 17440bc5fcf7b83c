"""infopt compiles Hugging Face language models into faster ones, and runs them."""

from typing import TYPE_CHECKING

from infopt.errors import InfoptError
from infopt.support.checkout import add_sibling_packages
from infopt.support.lazy import lazy_names
from infopt.support.version import VERSION as __version__

if TYPE_CHECKING:
    from infopt.compile.compiler import optimize
    from infopt.compile.exporting import export
    from infopt.measure.evaluation import evaluate
    from infopt.runtime.engine import Engine
    from infopt.runtime.generation import Generation
    from infopt.runtime.loading import load
    from infopt.runtime.model import Model

__all__ = ["Engine", "Generation", "InfoptError", "Model", "__version__", "evaluate", "export", "load", "optimize"]

add_sibling_packages()

__getattr__ = lazy_names(
    __name__,
    {
        "Engine": "runtime.engine",
        "Generation": "runtime.generation",
        "Model": "runtime.model",
        "evaluate": "measure.evaluation",
        "export": "compile.exporting",
        "load": "runtime.loading",
        "optimize": "compile.compiler",
        "passes": "passes",
    },
)
