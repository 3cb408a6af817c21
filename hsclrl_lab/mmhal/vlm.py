"""The vision-language model: loading it, and its prompt around an image and a question.

A prompt's *prefix* is all that precedes the question. It holds the image, so it is computed once
for all the questions about that image.
"""

import re
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.cache import Cache, hash_weights
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import open_image
from hsclrl_lab.mmhal.settings import Settings

SMOLVLM_TYPES = ("idefics3", "smolvlm")
PLACEHOLDER = "QUESTION"
LLAVA_SYSTEM_PROMPT = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions. "
)


def import_extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f'this needs {name}: run pip install ".[mmhal]" in hsclrl') from None


def import_transformers() -> Any:
    transformers = import_extra("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def get_model_type(name: str) -> str | None:
    return import_transformers().PreTrainedConfig.get_config_dict(name)[0].get("model_type")


def has_full_attention(config: Any) -> bool:
    """Whether each layer of a language model attends to all earlier tokens, and to nothing else."""
    layer_types = set(getattr(config, "layer_types", None) or [])
    has_window = getattr(config, "sliding_window", None)
    has_cross_attention = hasattr(config, "cross_attention_layers")
    return layer_types <= {"full_attention"} and not has_window and not has_cross_attention


def normalize_logits(logits: Tensor) -> Tensor:
    """Return log-probabilities: [..., vocabulary]."""
    log_probs = logits.float().log_softmax(-1)
    if log_probs.isnan().any():
        raise FloatingPointError("the model's probabilities are not finite")
    return log_probs


@dataclass(eq=False)
class Row:
    """One answer to `example`."""

    example: Example
    prompt: list[int]  # the token ids between the prefix and the answer
    answer: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of the generated tokens


class Prefix(NamedTuple):
    kv_cache: Any  # a transformers.Cache, with a batch of 1
    length: int  # in tokens
    next_position: int  # the position id of the token after it


class VLM:
    """A SmolVLM sees the whole image, and with `tiles`, `tile_grid` tiles along its longer side.

    LLaVA gets a system prompt, and its image is padded to a square, as in the benchmark's script.
    """

    def __init__(
        self, settings: Settings, device: torch.device, cache_root: Path | None = None
    ) -> None:
        name = settings.model
        tile_grid = settings.tile_grid if settings.tiles else 0
        transformers = import_transformers()
        model_type = get_model_type(name)
        is_smolvlm = model_type in SMOLVLM_TYPES
        # SmolVLM2's own processor needs num2words, for video. On images it equals SmolVLM's.
        loader = transformers.Idefics3Processor if is_smolvlm else transformers.AutoProcessor
        content = [{"type": "image"}, {"type": "text", "text": PLACEHOLDER}]
        try:
            self.model = transformers.AutoModelForImageTextToText.from_pretrained(
                name, dtype=settings.get_dtype()
            )
            self.processor = loader.from_pretrained(name)
            template = self.processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                enable_thinking=False,  # otherwise Qwen3.5 starts with its reasoning
            )
        except (ValueError, ImportError) as error:
            problem = str(error).strip().splitlines()[0]
            raise UserError(f"--model {name} is not a chat model for images: {problem}") from error
        if self.model.config.is_encoder_decoder:
            raise UserError(f"--model {name} is an encoder-decoder; it must be a decoder alone")
        self.can_share_prefix = has_full_attention(self.model.config.get_text_config())
        self.model.requires_grad_(False).to(device)
        self.device = device
        self.pad_to_square = model_type == "llava"  # its processor would crop the center
        self.template = LLAVA_SYSTEM_PROMPT + template if model_type == "llava" else template
        self.options: dict[str, Any] = {"do_image_splitting": tile_grid > 0} if is_smolvlm else {}
        image_processor = self.processor.image_processor
        if is_smolvlm and tile_grid:
            tile_size = image_processor.max_image_size["longest_edge"]
            self.options["size"] = {"longest_edge": tile_grid * tile_size}

        self.tokenizer = self.processor.tokenizer
        eos = self.model.generation_config.eos_token_id
        eos_ids = [self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        self.eos_ids = [token_id for token_id in eos_ids if token_id is not None]
        self.special_tokens = "|".join(map(re.escape, self.tokenizer.get_added_vocab()))
        backend = type(image_processor).__name__, image_processor.to_json_string()
        self.cache = Cache(cache_root, self.model, [self.template, self.options, backend])

    def compute_digest(self) -> str:
        """Identify the model wherever its files are, and in any dtype, by a few of its weights."""
        return hash_weights([self.model.get_input_embeddings().weight[:64].signbit()])

    def get_prefix_text(self) -> str:
        return self.template.partition(PLACEHOLDER)[0].rstrip(" ")  # a space joins the next word

    def preprocess(self, image: Image.Image, text: str = "") -> Any:
        """Return the model's inputs for `text`, or by default for the prefix."""
        if self.pad_to_square:
            color = tuple(int(255 * mean) for mean in self.processor.image_processor.image_mean)
            image = ImageOps.pad(image, (max(image.size), max(image.size)), color=color)
        has_bos = self.template.startswith(self.tokenizer.bos_token or "\0")
        options = self.options | {"add_special_tokens": not has_bos, "return_tensors": "pt"}
        inputs = self.processor(text=text or self.get_prefix_text(), images=[image], **options)
        return inputs.to(self.device, self.model.dtype)

    def run_prefix(self, example: Example) -> Prefix:
        """The vision tower has no adapter, so it runs once for each image, and is cached."""
        entry = self.cache.read_entry(example.image_hash)
        if entry:
            inputs, features = tree_map_only(Tensor, lambda x: x.to(self.device), entry)
            features = import_transformers().utils.ModelOutput(**features)
            inputs["mm_encoder_outputs"] = {"image": features}
        else:
            inputs = self.preprocess(open_image(example.image))
        output = self.model(**inputs, use_cache=True, logits_to_keep=1)
        if not entry and output.get("image_outputs"):
            inputs = {name: x for name, x in inputs.items() if not name.startswith("pixel")}
            features = {k: x for k, x in output.image_outputs.items() if "hidden_state" not in k}
            entry = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (inputs, features))
            self.cache.write_entry(example.image_hash, entry)
        length = inputs["input_ids"].shape[1]
        # With multimodal RoPE, as in Qwen-VL, an image takes fewer positions than tokens.
        return Prefix(
            output.cache, length, length + int(getattr(self.model.base_model, "rope_deltas", 0))
        )

    def compute_logits(
        self, kv_cache: Any, token_ids: Tensor, positions: Tensor, **kwargs: Any
    ) -> Tensor:
        """Append `token_ids` [B, T], at `positions` [B, T], to `kv_cache`: [B, T, vocabulary]."""
        inputs = {"input_ids": token_ids.to(self.device), "position_ids": positions.to(self.device)}
        return self.model(**inputs, cache=kv_cache, use_cache=True, **kwargs).logits.float()

    def format_prompt(self, question: str, answer: str = "") -> str:
        """Fill in the chat template. A special token's name in the text stays text."""
        question, answer = (
            re.sub(self.special_tokens, lambda name: " ".join(name[0]), text)
            for text in (question, answer)
        )
        separator = " " if answer and not self.template[-1].isspace() else ""
        return self.template.replace(PLACEHOLDER, question) + separator + answer

    def encode_prompt(self, question: str, answer: str = "") -> list[int]:
        """Return the token ids after the prefix."""
        text = self.format_prompt(question, answer)
        prefix_length = len(self.tokenizer.encode(self.get_prefix_text(), add_special_tokens=False))
        return self.tokenizer.encode(text, add_special_tokens=False)[prefix_length:]

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)
