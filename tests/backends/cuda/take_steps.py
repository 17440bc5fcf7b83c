"""Loads an artifact with ONNX Runtime on the stand-in GPU, and prints the driver's counts after each stage."""

import ctypes
import json
import sys
import threading

import infopt
from infopt.runtime.executor import Span

counts = {}


def note(stage):
    names, runtime = ("allocated_bytes", "launches", "graph_launches", "captures"), ctypes.CDLL("libcudart.so.13")
    counts[stage] = {name: ctypes.c_long.in_dll(runtime, name).value for name in names}


executor = infopt.load(sys.argv[1], backend="ort", device="cuda")._executor
note("load")
executor.step([Span(0, [5] * 40, prompt=40)])
note("prompt")
for _ in range(2):
    executor.step([Span(0, [5])], 1)
note("token")
(thread := threading.Thread(target=executor.step, args=([Span(0, [6])], 1))).start()
thread.join()
note("again")
executor.step([Span(0, [1, 2, 3], range(3), parents=[-1, 0, 0]), Span(1, [3])], 4)
executor.keep(0, [*range(44), 45])
executor.copy_prefix(0, 2, 9)
for graph in executor.signature.graphs:
    executor.step([Span(2, [7])], graph=graph)
note("tree")
print(json.dumps(counts))
