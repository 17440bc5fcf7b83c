"""Compile a model, save it, load it again and stream an answer.

python examples/quickstart.py [MODEL]
"""

import sys
import tempfile

import infopt

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
question = [{"role": "user", "content": "Why is the sky blue?"}]

with tempfile.TemporaryDirectory() as folder:
    infopt.optimize(source, passes="quantize:bits=8").save(folder)
    model = infopt.load(folder)

    for piece in model.stream(question, max_new_tokens=64):
        print(piece, end="", flush=True)

    out = model.generate(question, max_new_tokens=64, temperature=0.7, seed=1)
    print(f"\n\nSampled: {out.text}")
    print(f"\n{out.stats.decode_tokens / out.stats.decode_seconds:.0f} tokens/s, ended by {out.finish_reason}")
