"""What a package needs to add a backend."""

from infopt.runtime.backend import Backend, Sample

__all__ = ["Backend", "Sample"]
