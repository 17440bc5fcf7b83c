"""Takes the text model out of a multimodal wrapper, and checks that it gives the wrapper's logits on text."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from infopt.capture.float_model import without_kernel_advice
from infopt.capture.sources.causal import DecoderWithHead, causal_model
from infopt.capture.sources.towers import without_towers
from infopt.errors import UnsupportedModelError, first_line

_MAPPINGS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
_TOKENS, _WINDOW = 8, 4
"""The check narrows attention windows to fit its few tokens, so that it sees whether the wrapper keeps to them."""
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size")
_TOLERANCE = 1e-4
"""Of the spread. Both sides run the same modules, so even half precision gives the same bits."""


class _Output(NamedTuple):
    hidden: Tensor
    logits: Tensor


def wrapper_class(config: Any) -> Any:
    """transformers' class that writes text for a wrapper's config. None for any other config."""
    for kind in _MAPPINGS if config.get_text_config() is not config else ():
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{kind}_MAPPING")):
            return mapping[type(config)]
    return None


def text_config(config: Any) -> Any:
    """A wrapper's text config, with what only the outer config says: the weights' type and whether the head is tied."""
    _, *inputs = inspect.signature(wrapper_class(config).forward).parameters.values()
    for each in inputs:
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "input_ids":
            raise _refusal(config, f"it does not run on text alone (it needs {each.name})")
    try:
        with without_towers(config) as bare, torch.device("meta"):
            wrapper = wrapper_class(config)(bare)
    except Exception as error:  # The model's own code.
        raise _refusal(config, f"it cannot be built without its towers ({first_line(error)})") from error
    text = copy.deepcopy(config.get_text_config())
    text.dtype, text.tie_word_embeddings = config.dtype or text.dtype, _is_tied(*_parts(wrapper))
    return text


def text_weights(wrapper: Any) -> set[str]:
    """The wrapper's names for the weights and buffers of its text model."""
    own = {id(tensor) for part in _parts(wrapper) for tensor in part.state_dict(keep_vars=True).values()}
    return {name for name, tensor in wrapper.state_dict(keep_vars=True).items() if id(tensor) in own}


def text_model(wrapper: Any) -> Any:
    """A causal model that is made of the wrapper's own modules, so the caller must own the wrapper."""
    decoder, head = _parts(wrapper.eval())
    decoder.set_attn_implementation("eager")
    wrapper.config.get_text_config()._attn_implementation = "eager"
    decoder.config.tie_word_embeddings = _is_tied(decoder, head)
    ids = _text_ids(wrapper.config).to(decoder.get_input_embeddings().weight.device)
    with _narrow_windows(decoder.config), _narrow_windows(wrapper.config.get_text_config()):
        try:
            expected = _run(wrapper, head, ids)
        except Exception as error:  # The model's own code.
            raise _refusal(wrapper.config, f"it does not run on text alone ({first_line(error)})") from error
        for model in _candidates(decoder, head):
            try:
                found = _run(model.eval(), head, ids)
            except Exception as error:
                cause = f"its text model does not run outside it ({first_line(error)})"
                raise _refusal(wrapper.config, cause) from error
            if not _agree(found.hidden, expected.hidden):
                cause = "even on text it gives its text model other embeddings, positions, masks or states to attend to"
                raise _refusal(wrapper.config, cause)
            if _agree(found.logits, expected.logits):
                model.name_or_path, model.generation_config = wrapper.name_or_path, _generation_config(wrapper)
                return model
    raise _refusal(wrapper.config, "it applies a scale, soft cap or mask of its own to its text model's logits")


def _parts(wrapper: Any) -> tuple[Any, nn.Module]:
    """The outermost model that has the text config, and the head."""
    kind = type(wrapper.config.get_text_config())
    models = [each for each in wrapper.modules() if isinstance(each, PreTrainedModel)]
    decoder = next((each for each in models if type(each.config) is kind), None)
    if decoder is None:
        raise _refusal(wrapper.config, "its text model is not a module of its own")
    head = decoder.get_output_embeddings() or wrapper.get_output_embeddings()
    if head is None:
        raise _refusal(wrapper.config, f"a {type(wrapper).__name__} has no head that predicts tokens")
    return decoder, head


def _is_tied(decoder: Any, head: nn.Module) -> bool:
    return getattr(head, "weight", None) is decoder.get_input_embeddings().weight


def _candidates(decoder: Any, head: nn.Module) -> Iterator[Any]:
    """The text family's causal class may scale or cap the logits. Some wrappers do the same, and some do not."""
    if decoder.get_output_embeddings() is head:
        yield decoder
        return
    with torch.device("meta"):
        model = causal_model(copy.deepcopy(decoder.config))
    if type(model.base_model) is type(decoder) and not isinstance(model, DecoderWithHead):
        model.config = decoder.config
        setattr(model, model.base_model_prefix, decoder)
        model.set_output_embeddings(head)
        if not any(weight.is_meta for weight in model.parameters()):
            yield model
    yield DecoderWithHead(decoder, head)


def _text_ids(config: Any) -> Tensor:
    """Tokens for other media are named in the config, or lie at either end of the vocabulary."""
    named = [value for name, value in config.to_dict().items() if name.endswith(("token_id", "token_index"))]
    start = config.get_text_config().vocab_size // 4
    ids = [token for token in range(start, start + _TOKENS + len(named)) if token not in named]
    return torch.tensor([ids[:_TOKENS]])


@contextmanager
def _narrow_windows(config: Any) -> Iterator[None]:
    windows = {name: size for name in _WINDOW_FIELDS if (size := getattr(config, name, None))}
    config.update(dict.fromkeys(windows, _WINDOW))
    yield
    config.update(windows)


@torch.no_grad()
def _run(model: Any, head: nn.Module, ids: Tensor) -> _Output:
    read: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])), without_kernel_advice():
        logits = model(input_ids=ids, use_cache=False).logits
    return _Output(read[-1].float(), logits.float())


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Values that are not finite on both sides are left for capture to report."""
    limit = _TOLERANCE * expected.nan_to_num(0, 0, 0).std().item()
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=limit, equal_nan=True)


def _generation_config(wrapper: Any) -> GenerationConfig:
    generation = getattr(wrapper, "generation_config", None) or GenerationConfig.from_model_config(wrapper.config)
    if generation.eos_token_id in (None, []):
        generation.eos_token_id = getattr(wrapper.config, "eos_token_id", None)
    return generation


def _refusal(config: Any, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot take the text model out of this {config.model_type} model: {cause}.")
