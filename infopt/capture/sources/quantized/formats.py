"""How each quantization method stores a matrix. A reader takes the tensors whose names follow the module's own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.capture.sources.assembly import integer_weight
from infopt.ir import FloatWeight, Weight

Tensors = Mapping[str, Tensor]
Settings = Mapping[str, Any]
"""A `quantization_config`."""

_AWQ_ORDER = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort()
_FP4_LEVELS = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.int8)
"""Twice the values of E2M1, which makes them integers of 5 bits."""


def _unpack(words: Tensor, bits: int) -> Tensor:
    """uint8 fields that lie end to end along the last axis, least significant first."""
    data = words.contiguous().view(torch.uint8)
    starts = torch.arange(data.shape[-1] * 8 // bits) * bits
    pairs = data.short() | functional.pad(data[..., 1:], (0, 1)).short() << 8
    return (pairs[..., starts // 8] >> (starts % 8).short() & 2**bits - 1).to(torch.uint8)


def _affine(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> Weight:
    """`(codes - zeros) * scales`. `groups` says which group each input is in."""
    middle, (inputs, count), scales = 2 ** (bits - 1), (codes.shape[1], scales.shape[1]), scales.float()
    levels, offsets = (codes - middle).view(torch.int8), (middle - zeros.float()) * scales
    if groups is None or torch.equal(groups.long(), torch.arange(count).repeat_interleave(inputs // count)):
        return integer_weight(levels, bits, scales, offsets if offsets.any() else None)
    return FloatWeight(levels * scales[:, groups] + offsets[:, groups])


def _gptq(tensors: Tensors, settings: Settings) -> Weight:
    scales, packed = tensors["scales"].T, tensors["qweight"].T
    bits = 32 * tensors["qzeros"].shape[1] // len(scales)  # A config may give some modules other widths.
    zeros = _unpack(tensors["qzeros"], bits).T
    if _gptq_format(settings) == "gptq":  # The first version stores each less one.
        zeros = zeros + 1 & 2**bits - 1
    return _affine(_unpack(packed, bits), bits, scales, zeros, tensors.get("g_idx"))


def _gptq_format(settings: Settings) -> str:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _awq(tensors: Tensors, settings: Settings) -> Weight:
    codes, zeros = (
        _unpack(tensors[x], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T for x in ("qweight", "qzeros")
    )
    return _affine(codes, 4, tensors["scales"].T, zeros, None)


def _fp4(packed: Tensor, scales: Tensor) -> Weight:
    levels = _FP4_LEVELS[_unpack(packed, 4).int()]
    return integer_weight(levels.view(len(scales), -1), 5, scales / 2)


def _scales(stored: Tensor) -> Tensor:
    """Bytes are powers of two (E8M0)."""
    return (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()


def _mxfp4(tensors: Tensors, settings: Settings) -> Weight:
    return _fp4(tensors["blocks"], _scales(tensors["scales"]).flatten(0, -2))


def _fp8(tensors: Tensors, settings: Settings) -> Weight:
    """Its scales are for blocks of the matrix, for its rows, or for all of it."""
    weight = tensors["weight"].float()
    scales = _scales(tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"])
    scales = scales if scales.ndim == 2 else scales.view(-1, 1)
    schemes = (group.get("weights") or {} for group in settings.get("config_groups", {}).values())
    block = settings.get("weight_block_size") or next(filter(None, (x.get("block_structure") for x in schemes)), (1, 1))
    for axis, (size, count) in enumerate(zip(weight.shape, scales.shape, strict=True)):
        run = block[axis] if count == -(-size // block[axis]) else size // count  # The last block may be cut short.
        scales = scales.repeat_interleave(run, axis).narrow(axis, 0, size)
    return FloatWeight(weight.mul_(scales))


def _compressed(tensors: Tensors, settings: Settings) -> Weight:
    stored = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    if stored.is_floating_point():
        return _fp8(tensors, settings)
    scales = _scales(tensors["weight_scale"])
    if stored.dtype == torch.uint8:
        return _fp4(stored, scales / tensors.get("weight_global_scale", 1))
    zeros = tensors.get("weight_zero_point", torch.tensor(0))
    if stored.dtype == torch.int8:
        codes, bits = stored.view(torch.uint8) + 128, 8
    else:
        inputs = int(tensors["weight_shape"][1])
        codes = _unpack(stored, bits := 32 * stored.shape[1] // inputs)[:, :inputs]
    scales = scales.view(-1, scales.shape[-1] if scales.ndim == 2 else 1).expand(len(codes), -1)
    zeros = _unpack(zeros.T, bits).T[: len(codes)] if zeros.dtype == torch.int32 else zeros.float() + 2 ** (bits - 1)
    groups = tensors.get("weight_g_idx")
    return _affine(codes, bits, scales, zeros, None if groups is None or (groups < 0).any() else groups)


READERS: dict[str, Callable[[Tensors, Settings], Weight]] = {
    "awq": _awq,
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
_COMPRESSED = {f"{x}-quantized" for x in ("float", "int", "mxfp4-pack", "naive", "nvfp4-pack", "pack")}


def unsupported_part(settings: Settings) -> str | None:
    """What keeps a checkpoint with this `quantization_config` from being read, if anything."""
    method = settings.get("quant_method")
    if method not in READERS:
        return f"the method {method!r}"
    if method == "gptq" and _gptq_format(settings) not in ("gptq", "gptq_v2"):
        return f"GPTQ's format {_gptq_format(settings)!r}"
    if (
        method == "awq"
        and (version := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm"
    ):
        return f"AWQ's version {version!r}"
    if method == "compressed-tensors":
        formats = {x.get("format") or settings.get("format") for x in settings.get("config_groups", {}).values()}
        formats |= {(settings.get("sparsity_config") or {}).get("format", "dense")}
        if others := formats - _COMPRESSED - {"dense"}:
            return f"compressed-tensors' format {others.pop()!r}"
        if settings.get("transform_config"):
            return "compressed-tensors' transforms"
    return None
