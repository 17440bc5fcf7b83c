import ctypes
import gc
import sys
from pathlib import Path

import pytest
from infopt.backends.tvm import executable


def loaded_paths():
    """As the dynamic loader lists them, which is how TVM finds them for a backtrace."""
    found = set()

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)
    def note(info, *_):
        found.add(info[1].decode())
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(note, None)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux loads a build from memory.")
def test_a_loaded_builds_path_stays_its_own_until_it_is_dropped(artifact):
    gc.collect()
    before, module = loaded_paths(), executable.load(artifact / "build/tvm")
    (path,) = map(Path, loaded_paths() - before)
    assert path.read_bytes() == (artifact / "build/tvm" / executable.LIBRARY).read_bytes()
    del module
    assert not path.exists()
