"""Tiny heads as their authors save them, each with a definition in PyTorch that follows the paper."""

import json

import safetensors.torch
import torch
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

from tests.tiny import VOCABULARY

HIDDEN = 64


def _randomized(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.2 * noise if weight.ndim == 1 else noise / weight.shape[-1] ** 0.5
    return module.eval().requires_grad_(False)


def _save(folder, config, tensors, file):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (safetensors.torch.save_file if file.endswith("safetensors") else torch.save)(dict(tensors), folder / file)
    return folder


class _MedusaBlock(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)

    def forward(self, x):
        return x + nn.functional.silu(self.linear(x))


def medusa(folder, hidden=HIDDEN, vocabulary=VOCABULARY):
    def head():
        return nn.Sequential(_MedusaBlock(hidden), _MedusaBlock(hidden), nn.Linear(hidden, vocabulary, bias=False))

    heads = _randomized(nn.ModuleList([head() for _ in range(3)]), 1)
    _save(folder, {"medusa_num_heads": 2, "medusa_num_layers": 2}, heads.state_dict(), "medusa_lm_head.pt")
    return heads


class Eagle3(nn.Module):
    def __init__(self, hidden=HIDDEN, vocabulary=VOCABULARY):
        super().__init__()
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96, "num_hidden_layers": 1}
        self.config = LlamaConfig(hidden_size=hidden, vocab_size=vocabulary, rope_theta=500.0, **sizes)
        self.config._attn_implementation = "sdpa"
        self.midlayer = layer = llama.LlamaDecoderLayer(self.config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(hidden), llama.LlamaRMSNorm(hidden)
        self.fc, self.lm_head = nn.Linear(3 * hidden, hidden, False), nn.Linear(hidden, 100, False)
        self.register_buffer("d2t", torch.arange(100) + 5)  # So its token `i` is the model's `2 * i + 5`.
        _randomized(self, 2)

    def save(self, folder, file="model.safetensors", **config):
        return _save(folder, self.config.to_dict() | config, self.state_dict(), file)

    def features(self, source, ids, layers):
        entering = source(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return self.fc(torch.cat([entering[layer][0] for layer in layers], 1))

    def forward(self, features, embedded):
        layer, waves = self.midlayer, llama.LlamaRotaryEmbedding(self.config)
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(features)], 1)[None]
        x = features + layer.self_attn(both, waves(both, torch.arange(len(features))[None]), None)[0][0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x, self.lm_head(self.norm(x))


def with_mtp(source, folder, names):
    """Saves `source` with a multi-token prediction layer. `names` turns transformers' names into the checkpoint's."""
    source.save_pretrained(folder)
    source.config.num_mtp_layers, source.config.mtp_layer_types = 1, ["full_attention"]
    mtp = MtpModel(source, 1)
    _randomized(mtp.layers, 3)
    own = {names(name): tensor for name, tensor in mtp.layers[0].state_dict().items()}
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors | own, file, {"format": "pt"})
    return mtp.eval()
