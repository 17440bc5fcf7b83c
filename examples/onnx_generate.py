"""Greedy decoding from a `genai` or `standard` export, with only onnxruntime, tokenizers and NumPy.

infopt export ARTIFACT -o OUT --format standard
python examples/onnx_generate.py OUT "Once upon a time"
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def generate(folder: Path, prompt: list[int], max_new_tokens: int = 64) -> list[int]:
    config = json.loads((folder / "config.json").read_text())
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    # Layers differ, so each takes its shape from the graph. A cache starts empty, and a recurrent state as zeros.
    past = {
        each.name: np.zeros([1, *(n if isinstance(n, int) else 0 for n in each.shape[1:])], np.float32)
        for each in session.get_inputs()
        if each.name.startswith("past_key_values")
    }
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    tokens, cached = list(prompt), 0
    while len(tokens) < min(len(prompt) + max_new_tokens, config["max_position_embeddings"]):
        step = {
            "input_ids": np.array([tokens[cached:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(cached, len(tokens), dtype=np.int64)[None],
        }
        logits, *present = session.run(outputs, step | past)
        past, cached = dict(zip(past, present, strict=True)), len(tokens)
        if (token := int(logits[0, -1].argmax())) in np.ravel(config.get("eos_token_id", [])):
            break
        tokens.append(token)
    return tokens[len(prompt) :]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
    print(tokenizer.decode(generate(Path(sys.argv[1]), tokenizer.encode(sys.argv[2]).ids)))
