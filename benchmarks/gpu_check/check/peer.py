"""PyTorch's own int4 matmul, under a CUDA graph. It runs only a step's matmuls, which favours it."""

import time

import torch

from .shapes import Shape
from .timing import Timer


def matmuls_timer(shape: Shape, tokens: int, group_size: int) -> Timer:
    """The linears that read one value are joined, as gpt-fast does for attention's."""
    kv_width = shape.width // shape.heads * shape.kv_heads
    attention = [(shape.width + 2 * kv_width, shape.width), (shape.width, shape.width)]
    layer = [*attention, (2 * shape.mlp, shape.width), (shape.width, shape.mlp)]
    operands = []
    for outputs, inputs in [*layer * shape.layers, (shape.vocabulary, shape.width)]:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        scales = 0.01 * torch.randn(inputs // group_size, outputs, 2, dtype=torch.bfloat16, device="cuda")
        x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device="cuda")
        operands.append((x, torch._convert_weight_to_int4pack(codes, 8), group_size, scales))

    def multiply() -> None:
        for each in operands:
            torch._weight_int4pack_mm(*each)

    multiply()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()

    def timed(kept: object = operands) -> float:
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return timed
