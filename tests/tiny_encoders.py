"""Tiny random encoders, saved as sentence-transformers saves them, and plain PyTorch to say what they should give."""

import json

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

WORDS = [f"w{number}" for number in range(195)]
CONTEXT = 200
_DECODER = {"num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "bert": {},
    "roberta": {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1},
    "distilbert": {"hidden_dim": 96},
    "mpnet": {"max_position_embeddings": CONTEXT + 2},
    "modernbert": {"local_attention": 20, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": _DECODER,
}


def encoder_model(family="bert", labels=None, **overrides):
    settings = {
        "vocab_size": len(WORDS) + 5,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "num_labels": labels or 2,
    }
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, _DECODER) | overrides)
    torch.manual_seed(0)
    kind = AutoModelForSequenceClassification if labels else AutoModel
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "relative" in name:
            weight += (0.1 if weight.ndim == 1 else 1) * torch.randn_like(weight)
    return model


def encoder_tokenizer(has_types=True, **settings):
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "query", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    special = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=names, **special | settings)


def texts_of(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, length)) for length in lengths]


def save_embedder(folder, model, pooling=None, after=("Normalize",), tokenizer=None, **files):
    """`after` has "Normalize" and `nn.Linear`s, which get a tanh. `files` are more JSON files, by their stems."""
    model.save_pretrained(folder)
    (tokenizer or encoder_tokenizer(False)).save_pretrained(folder)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    files["1_Pooling/config"] = pooling or {"pooling_mode_mean_tokens": True}
    for number, layer in enumerate(after, 2):
        kind = layer if isinstance(layer, str) else "Dense"
        modules.append((kind, path := f"{number}_{kind}"))
        if kind == "Dense":
            (folder / path).mkdir()
            tensors = {f"linear.{name}": tensor for name, tensor in layer.state_dict().items()}
            safetensors.torch.save_file(tensors, folder / path / "model.safetensors")
            sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": True}
            files[f"{path}/config"] = sizes | {"activation_function": "torch.nn.modules.activation.Tanh"}
    files["modules"] = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    for stem, content in files.items():
        (folder / stem).parent.mkdir(exist_ok=True)
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def hidden_states(model, text, tokenizer=None, limit=CONTEXT):
    given = (tokenizer or encoder_tokenizer(False))(text, truncation=True, max_length=limit, return_tensors="pt")
    return model(**given)[0][0]


def mean_embeddings(model, texts, **options):
    means = torch.stack([hidden_states(model, text, **options).mean(0) for text in texts])
    return torch.nn.functional.normalize(means).numpy()


def source_scores(model, tokenizer, query, documents):
    pairs = (tokenizer([[query, each]], truncation=True, max_length=CONTEXT, return_tensors="pt") for each in documents)
    return torch.cat([model(**pair).logits for pair in pairs]).squeeze(1).numpy()
