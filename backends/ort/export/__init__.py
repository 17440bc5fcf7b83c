"""The export formats: for each, its graph's ops, its files' names and its config."""

import reprlib
from pathlib import Path
from typing import Any, ClassVar

from infopt.compile.exporting import Format, write_json
from infopt.errors import UnsupportedModelError
from infopt.ir import Program, QuantizedWeight, ops
from infopt.ir.program import weight_names
from infopt.ir.verifier import recurrent_states
from infopt.runtime.speculation.head import HEAD

from .. import formats
from ..encoder_graph import EncoderGraph
from ..fused_ops import FusedOps
from ..plan import Layer
from ..standard_ops import StandardOps
from ..writer import DataFile, Writer
from .encoder_decoder import FirstHalf, SecondHalf
from .graphs import Decoder, DraftHead, FusedDecoder, StandardDecoder, WebDecoder

_MOST_WEB_BYTES = 2**31 - 1
_GENAI_SEARCH = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "min_length",
    "no_repeat_ngram_size",
)
_NOT_IN_GENAI = ("min_p", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


class Standard(Format):
    dialect: ClassVar[type[StandardOps]] = StandardOps
    decoder: ClassVar[type[Decoder]] = StandardDecoder

    def write(self, program: Program, settings: dict[str, Any], folder: Path) -> list[str]:
        path, data_name = self.paths(program)
        (folder / path).parent.mkdir(exist_ok=True)
        data = DataFile((folder / path).with_name(data_name))
        decoder = self.decoder(program, writer := Writer(data), self.dialect(program, writer, 2))
        decoder.save(path.name)
        if HEAD in program.graphs:
            head = DraftHead(program, program.graphs[HEAD], writer := Writer(data), self.dialect(program, writer, 2))
            head.save("draft_head.onnx")
        notes = [*formats.shortcomings(program), *self.configure(decoder, settings, folder)]
        if any(program.nodes(ops.sparsify)):
            notes.append("An export cannot tell a prompt from an answer, so only steps of a single token are sparse.")
        if switch := program.rope_switch:
            notes.append(
                f"LongRoPE changes every key once a sequence is longer than {switch} tokens, and no stock runtime "
                "reads the sequence again. When one grows past that, start it again with an empty cache."
            )
        return notes

    def write_encoder(self, program: Program, folder: Path) -> list[str]:
        path, data_name = Standard.paths(self, program)
        writer = Writer(DataFile(folder / data_name))
        EncoderGraph(program, writer, self.dialect(program, writer, 2)).save(path.name)
        return [*formats.shortcomings(program)]

    def write_encoder_decoder(self, program: Program, settings: dict[str, Any], folder: Path) -> list[str]:
        if self.decoder is not StandardDecoder:
            return super().write_encoder_decoder(program, settings, folder)
        encoder = program.halves[0]
        first, second = (Writer(DataFile(folder / f"{half}_model.onnx.data")) for half in ("encoder", "decoder"))
        FirstHalf(encoder, first, self.dialect(encoder, first, 2)).save_for(program, "encoder_model.onnx")
        (decoder := SecondHalf(program, second, self.dialect(program, second, 2))).save("decoder_model.onnx")
        notes = [note for half in program.halves for note in formats.shortcomings(half)]
        return [*dict.fromkeys(notes), *self.configure(decoder, settings, folder)]

    def paths(self, program: Program) -> tuple[Path, str]:
        """The model's, and the name of its data."""
        return Path("model.onnx"), "model.onnx.data"

    def configure(self, decoder: Decoder, settings: dict[str, Any], folder: Path) -> list[str]:
        write_json(folder / "config.json", _config(decoder, settings))
        return []


class GenAi(Standard):
    dialect, decoder = FusedOps, FusedDecoder
    native_ops = frozenset({"two_stage_linear"})

    def configure(self, decoder: Decoder, settings: dict[str, Any], folder: Path) -> list[str]:
        config, notes = _config(decoder, settings), super().configure(decoder, settings, folder)
        notes += [
            f"GenAI has no {name}, so the model's default of {reprlib.repr(settings[name])} is left out."
            for name in _NOT_IN_GENAI
            if settings.get(name)
        ]
        if (eos := settings.get("eos_token_id")) is None:
            notes.append("GenAI needs an end-of-text token, and the model has none. It is given token 0.")
        first_eos = (eos[0] if isinstance(eos, list) else eos) if eos else 0
        inputs = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
        graph: dict[str, Any] = {
            "filename": "model.onnx",
            "session_options": {"provider_options": []},
            "head_size": config["head_dim"],
            **{key: config[key] for key in config if key == "hidden_size" or key.startswith("num_")},
            "inputs": inputs | {f"past_{x}_names": f"past_key_values.%d.{x}" for x in ("key", "value")},
            "outputs": {"logits": "logits"} | {f"present_{x}_names": f"present.%d.{x}" for x in ("key", "value")},
        }
        if any(decoder.recurrent_layers.states.values()):
            graph["inputs"] |= {f"past_{x}_names": f"past_key_values.%d.{x}_state" for x in ("conv", "recurrent")}
            graph["outputs"] |= {f"present_{x}_names": f"present.%d.{x}_state" for x in ("conv", "recurrent")}
        model = {
            "type": "decoder",
            "context_length": decoder.program.max_context,
            "vocab_size": config["vocab_size"],
            "eos_token_id": eos or 0,
            **{name: settings.get(name, first_eos) for name in ("bos_token_id", "pad_token_id")},
            "decoder": graph,
        }
        search = {"max_length": decoder.program.max_context, "past_present_share_buffer": True}
        search |= {name: settings[name] for name in _GENAI_SEARCH if name in settings}
        write_json(folder / "genai_config.json", {"model": model, "search": search})
        return notes


class Web(Standard):
    dialect, decoder = FusedOps, WebDecoder
    _SUFFIXES: ClassVar = {"q4": "_q4", "q8": "_quantized", "fp32": ""}

    def write(self, program: Program, settings: dict[str, Any], folder: Path) -> list[str]:
        if recurrent_states(program):
            raise UnsupportedModelError(
                "This model has recurrent layers, and transformers.js feeds their state only to the families that it "
                "has code for. Use the format 'standard' or 'genai'."
            )
        return super().write(program, settings, folder)

    def write_encoder(self, program: Program, folder: Path) -> list[str]:
        return Format.write_encoder(self, program, folder)

    def paths(self, program: Program) -> tuple[Path, str]:
        name = f"model{self._SUFFIXES[_web_type(program)]}.onnx"
        return Path("onnx", name), f"{name}_data"

    def configure(self, decoder: Decoder, settings: dict[str, Any], folder: Path) -> list[str]:
        """transformers.js knows a model by its type. To it, a Llama is any graph with these inputs and outputs."""
        own = {"dtype": _web_type(decoder.program), "use_external_data_format": True}
        kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "transformers.js_config": own}
        write_json(folder / "config.json", _config(decoder, settings) | kind)
        notes = [
            f"transformers.js does not apply {name}, so the model's default of {settings[name]} has no effect."
            for name in ("min_p", "top_p")
            if name in settings and settings["do_sample"]
        ]
        if (size := sum(path.stat().st_size for path in folder.glob("onnx/*_data"))) > _MOST_WEB_BYTES:
            notes.append(f"The weights take {size / 2**30:.1f} GiB, and browsers load at most 2. Quantize the model.")
        return notes


def _web_type(program: Program) -> str:
    """A name for the file, after the narrowest of the main graph's weights."""
    weights = [program.weights[name] for node in program.main.nodes for name in weight_names(node)]
    widths = [formats.stored_bits(weight) for weight in weights if isinstance(weight, QuantizedWeight)]
    return f"q{min(widths)}" if widths else "fp32"


def _config(decoder: Decoder, settings: dict[str, Any]) -> dict[str, Any]:
    """Heads are those of the largest layer. The graph's inputs have each layer's own."""
    layers = decoder.layers or [(1, Layer(1, 1))]
    return {
        "vocab_size": decoder.logits_size,
        "hidden_size": decoder.hidden_size,
        "max_position_embeddings": decoder.program.max_context,
        "num_hidden_layers": len(decoder.layers),
        "num_attention_heads": max(heads for heads, _ in layers),
        "num_key_value_heads": max(layer.kv_heads for _, layer in layers),
        "head_dim": max(layer.head_size for _, layer in layers),
        **{name: value for name, value in settings.items() if name.endswith("_token_id")},
    }
