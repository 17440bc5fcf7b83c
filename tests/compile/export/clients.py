"""Prints what a client generates from an export, in a process in which infopt cannot be imported."""

import json
import runpy
import sys
from pathlib import Path

sys.modules["infopt"] = None
client, folder, prompt, count = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])

if client == "loop":
    generate = runpy.run_path(Path(__file__).parents[3] / "examples/onnx_generate.py")["generate"]
    print(generate(Path(folder), prompt, count))
else:
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    if isinstance(prompt, str):
        tokenizer = genai.Tokenizer(model)
        chat = tokenizer.apply_chat_template(
            json.dumps([{"role": "user", "content": prompt}]), add_generation_prompt=True
        )
        prompt = tokenizer.encode(chat).tolist()
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + count)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    print(generator.get_sequence(0)[len(prompt) :].tolist())
