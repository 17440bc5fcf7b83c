"""What a package needs to add a strategy of search."""

from infopt.runtime.search.branches import Branches
from infopt.runtime.search.strategy import Ranked, Strategy

__all__ = ["Branches", "Ranked", "Strategy"]
