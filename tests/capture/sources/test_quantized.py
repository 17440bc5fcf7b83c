"""Each method's packing is written here with Python's integers, and the oracle is the float model it stands for."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import infopt
from infopt.capture import capture
from infopt.capture.sources.loading import find_source, load_model
from infopt.errors import UnsupportedModelError, UsageError
from tests.tiny import random_ids, relative_error, source_logits, tiny_model, tiny_of

IDS = random_ids(20)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(fields, bits):
    """Each row's fields end to end, least significant first, in int32."""
    numbers = [sum(field << bits * place for place, field in enumerate(row)) for row in fields.tolist()]
    size = -(-fields.shape[1] * bits // 32) * 4
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(len(fields), -1)


def affine(shape, bits, group, is_symmetric, is_shuffled=False):
    codes, groups = torch.randint(2**bits, shape), torch.arange(shape[1]) // group
    scales = (torch.rand(shape[0], int(groups[-1]) + 1) / 2**bits + 1e-3).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) + (not is_symmetric) * torch.randint(-1, 2, scales.shape)
    groups = groups[torch.randperm(shape[1])] if is_shuffled else groups
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(shape, bits=4, group=32, is_symmetric=True, is_shuffled=False, less=1):
    codes, scales, zeros, groups, values = affine(shape, bits, group, is_symmetric, is_shuffled)
    stored = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - less, bits), "scales": scales.T}
    return stored | {"g_idx": groups.int()}, values


def awq(shape):
    codes, scales, zeros, _, values = affine(shape, 4, 32, False)
    order = (torch.arange(0, shape[0], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}, values


def packed(shape):
    codes, scales, zeros, _, values = affine(shape, 4, 16, False)
    stored = {"weight_packed": pack(codes, 4), "weight_scale": scales, "weight_zero_point": pack(zeros.T, 4).T}
    return stored | {"weight_shape": torch.tensor(shape)}, values


def int8(shape):
    codes, scales, _, _, values = affine(shape, 8, shape[1], True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}, values


def nvfp4(shape):
    codes, scales = torch.randint(16, shape), (torch.rand(shape[0], shape[1] // 16) + 1).to(torch.float8_e4m3fn)
    stored = {"weight_packed": pack(codes, 4).view(torch.uint8), "weight_scale": scales}
    values = FP4[codes] * scales.float().repeat_interleave(16, 1) / 20
    return stored | {"weight_global_scale": torch.tensor([20.0])}, values


def fp8(shape):
    weight, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(*(-(-size // 64) for size in shape)) / 4
    spread = torch.kron(scales, torch.ones(64, 64))[: shape[0], : shape[1]]
    return {"weight": weight, "weight_scale_inv": scales}, weight.float() * spread


def save(model, folder, quantize, settings):
    """Quantize its layers' linears in `folder`, and return the float model that they stand for."""
    model.save_pretrained(folder)
    floats, stored = safetensors.torch.load_file(file := folder / "model.safetensors"), {}
    for name, weight in floats.items():
        if ".layers." in name and name.endswith(".weight") and weight.ndim == 2 and len(weight) >= 32:
            parts, floats[name] = quantize(tuple(weight.shape))
            stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        else:
            stored[name] = floats[name] = weight.clone()
    (floated := folder / "floats").mkdir()
    safetensors.torch.save_file(floats, floated / file.name)
    model.config.save_pretrained(floated)
    write(folder, stored, settings)
    return AutoModelForCausalLM.from_pretrained(floated).requires_grad_(False)


def write(folder, stored, settings):
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def compressed(kind):
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"all": {"weights": {}}}}


def check(folder, expected, formats):
    program = capture(load_model(find_source(folder))[0])
    assert {weight.format for weight in program.weights.values()} - {"float32"} == formats
    assert relative_error(program.run(torch.tensor(IDS))[1], source_logits(expected, IDS)) < 5e-3


GPTQ = {"quant_method": "gptq"}


@pytest.mark.parametrize(
    ("quantize", "settings", "formats"),
    [
        (gptq, GPTQ, {"int4/32"}),
        (partial(gptq, bits=3, is_symmetric=False), GPTQ, {"int3/32+offsets"}),
        (partial(gptq, bits=8, group=96, less=0), GPTQ | {"checkpoint_format": "gptq_v2"}, {"int8/32", "int8/64"}),
        (partial(gptq, is_shuffled=True), GPTQ, {"float16"}),
        (awq, {"quant_method": "awq", "version": "GEMM"}, {"int4/32+offsets"}),
        (packed, compressed("pack-quantized"), {"int4/16+offsets"}),
        (int8, compressed("int-quantized"), {"int8/32", "int8/64"}),
        (nvfp4, compressed("nvfp4-pack-quantized"), {"int5/16"}),
        (fp8, {"quant_method": "fp8", "weight_block_size": [64, 64]}, {"float16"}),
    ],
)
def test_a_method_gives_its_models_logits(tmp_path, caplog, quantize, settings, formats):
    check(
        tmp_path,
        save(tiny_model("qwen2", num_hidden_layers=1, layer_types=None), tmp_path, quantize, settings),
        formats,
    )
    assert ("widened to floats" in caplog.text) == (formats == {"float16"})


def test_a_fused_projection_is_split_as_integers(tmp_path):
    check(
        tmp_path,
        save(tiny_model("phi3", num_hidden_layers=1), tmp_path, awq, {"quant_method": "awq"}),
        {"int4/32+offsets"},
    )


def test_experts_are_stacked_in_order_and_run_on_their_integers(tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=12, intermediate_size=32)
    check(tmp_path, expected := save(model, tmp_path, packed, compressed("pack-quantized")), {"int4/16+offsets"})
    errors = abs(infopt.optimize(tmp_path).logits(IDS) - source_logits(expected, IDS)).mean(1)
    assert sorted(errors)[-4] < 0.05 * source_logits(expected, IDS).std()  # Rounding may change a token's experts.


def test_mxfp4_experts_are_integers_of_five_bits(tmp_path):
    model = tiny_of("biases and clamps")
    model.save_pretrained(tmp_path)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            del stored[name]
    write(tmp_path, stored, {"quant_method": "mxfp4"})
    check(tmp_path, model, {"int5/32"})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's version 'gemv'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's format 'marlin'"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("pack-quantized") | {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_another_packing_is_refused_from_the_config(llama, tmp_path, settings, cause):
    llama.config.save_pretrained(tmp_path)
    write(tmp_path, {}, settings)
    with pytest.raises(UnsupportedModelError, match=cause):
        find_source(tmp_path)


def test_tensors_that_are_not_of_the_method_are_refused(tmp_path):
    save(tiny_model(num_hidden_layers=1), tmp_path, int8, GPTQ)
    with pytest.raises(UsageError, match="as gptq: it has no 'scales'"):
        load_model(find_source(tmp_path))


def test_scales_that_would_be_passed_over_are_refused(tmp_path):
    save(tiny_model(num_hidden_layers=1), tmp_path, fp8, None)
    with pytest.raises(UnsupportedModelError, match="no quantization_config to say how"):
        load_model(find_source(tmp_path))
    stored = {name: x.clone() for name, x in safetensors.torch.load_file(tmp_path / "model.safetensors").items()}
    stored |= {"lm_head.bias": torch.zeros(300), "model.layers.0.mlp.act.scales": torch.ones(96)}
    write(tmp_path, stored, {"quant_method": "fp8", "weight_block_size": [64, 64]})
    with pytest.raises(UnsupportedModelError, match=r"act\.scales is not supported"):
        load_model(find_source(tmp_path))
