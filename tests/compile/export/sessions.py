"""Exports an artifact, and runs the graph in a plain session."""

import numpy as np
import onnx
import onnxruntime

import infopt

FORMATS = ["genai", "standard", "web"]


def exported(artifact, form):
    infopt.export(artifact, folder := artifact.with_name(form), format=form)
    (path,) = folder.rglob("model*.onnx")
    if form == "standard":
        for each in folder.glob("*.onnx"):
            onnx.checker.check_model(each, full_check=True)
            assert [opset.domain for opset in onnx.load(each, load_external_data=False).opset_import] == [""]
    return path


def run(path, ids, steps, mask=None):
    """Every output for a batch of `ids`, which is fed in steps of these lengths."""
    session, ids = onnxruntime.InferenceSession(path), np.array(ids)
    mask = np.ones_like(ids) if mask is None else np.array(mask)
    caches = [each for each in session.get_inputs() if each.name.startswith("past")]
    shapes = {each.name: [n if isinstance(n, int) else 0 for n in each.shape[1:]] for each in caches}
    past = {name: np.zeros((len(ids), *shape), np.float32) for name, shape in shapes.items()}
    names, results, start = [each.name for each in session.get_outputs()], [], 0
    for end in np.cumsum(steps):
        positions = (mask.cumsum(1) - 1).clip(0)[:, start:end]
        inputs = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end], "position_ids": positions}
        results.append(dict(zip(names, session.run(None, inputs | past), strict=True)))
        past, start = {name: results[-1][name.replace("past_key_values", "present")] for name in past}, end
    return {name: np.concatenate([each[name] for each in results], 1) for name in names if "present" not in name}
