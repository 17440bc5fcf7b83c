"""What a package needs to add a drafter."""

from infopt.runtime.speculation.drafter import Drafter, Target

__all__ = ["Drafter", "Target"]
