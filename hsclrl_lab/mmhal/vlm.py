"""The frozen vision-language model: loading it, and its prompt around an image and a question."""

import re
from typing import Any

import torch
from PIL import Image, ImageOps

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.images import ImageSource, open_image
from hsclrl_lab.mmhal.tree import attend

# SmolVLM2's own processor needs torchvision, for video. On images it equals SmolVLM's.
PROCESSORS = {"idefics3": "Idefics3", "smolvlm": "Idefics3", "llava": "Llava"}
PLACEHOLDER = "QUESTION"
LLAVA_SYSTEM_PROMPT = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions. "
)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError('this needs transformers: run pip install ".[mmhal]" in hsclrl') from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def get_model_type(name: str) -> str | None:
    return import_transformers().PreTrainedConfig.get_config_dict(name)[0].get("model_type")


def get_model_dtype(model_type: str, device: torch.device) -> torch.dtype:
    """LLaVA-1.5 was trained in fp16, which a GPU without bf16 has. In fp32 it takes 28 GB."""
    dtype = hardware.get_compute_dtype(device)
    if model_type == "llava" and device.type == "cuda" and dtype == torch.float32:
        return torch.float16
    return dtype


class VLM:
    """A SmolVLM sees the whole image, and `tile_grid` tiles along its longer side if that is not 0.

    LLaVA gets a system prompt, and its image is padded to a square, as in the benchmark's script.
    """

    def __init__(self, name: str, tile_grid: int, device: torch.device) -> None:
        transformers = import_transformers()
        model_type = get_model_type(name)
        if model_type not in PROCESSORS:
            raise UserError(f"--model {name} is not a SmolVLM, a SmolVLM2 or a LLaVA-1.5")
        processor_type = getattr(transformers, f"{PROCESSORS[model_type]}Processor")
        self.processor = processor_type.from_pretrained(name)
        is_llava = model_type == "llava"
        self.pad_to_square = is_llava  # its processor would crop the center
        self.options: dict[str, Any] = {}
        if not is_llava:
            self.options["do_image_splitting"] = tile_grid > 0
        if not is_llava and tile_grid:
            tile_size = self.processor.image_processor.max_image_size["longest_edge"]
            self.options["size"] = {"longest_edge": tile_grid * tile_size}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, dtype=get_model_dtype(model_type, device), attn_implementation="eager"
        )
        self.model.requires_grad_(False).to(device)
        self.device = device
        self.text_model = self.model.get_decoder()
        transformers.AttentionInterface.register("tree", attend)
        self.text_model.set_attn_implementation("tree")

        self.tokenizer = self.processor.tokenizer
        eos = self.model.generation_config.eos_token_id
        self.eos_ids = {self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
        self.special_tokens = "|".join(map(re.escape, self.tokenizer.get_added_vocab()))
        content = [{"type": "image"}, {"type": "text", "text": PLACEHOLDER}]
        template = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        if is_llava:
            template = LLAVA_SYSTEM_PROMPT + template
        self.prefix, self.image_token, self.suffix = template.partition(
            str(self.processor.image_token)
        )

    def list_context(self) -> list[Any]:
        """Return all that the outputs depend on besides the weights, for a cache key."""
        image_processor = self.processor.image_processor  # its class is the backend: PIL or not
        backend = type(image_processor).__name__, image_processor.to_json_string()
        return [self.prefix, self.suffix, self.options, backend]

    def preprocess(self, image: Image.Image) -> Any:
        if self.pad_to_square:
            color = tuple(int(255 * x) for x in self.processor.image_processor.image_mean)
            image = ImageOps.pad(image, (max(image.size), max(image.size)), color=color)
        has_bos = self.prefix.startswith(self.tokenizer.bos_token or "\0")
        options = self.options | {"add_special_tokens": not has_bos, "return_tensors": "pt"}
        return self.processor(text=self.prefix + self.image_token, images=[image], **options)

    def embed_image(self, image: ImageSource) -> torch.Tensor:
        """Return the input embeddings of the prompt up to the image's end: [tokens, width]."""
        inputs = self.preprocess(open_image(image)).to(self.device, self.model.dtype)
        pixels = {name: x for name, x in inputs.items() if name.startswith("pixel")}
        features = torch.cat(list(self.model.get_image_features(**pixels).pooler_output))
        token_ids = inputs.input_ids[0]
        embeddings = self.text_model.embed_tokens(token_ids)
        embeddings[token_ids == self.model.config.image_token_id] = features
        return embeddings

    def encode_prompt(self, question: str, answer: str = "") -> list[int]:
        """Return the token ids after the image. A special token's name in the text stays text."""
        question, answer = (
            re.sub(self.special_tokens, lambda name: " ".join(name[0]), text)
            for text in (question, answer)
        )
        text = self.suffix.replace(PLACEHOLDER, question) + (answer and f" {answer}")
        return self.tokenizer.encode(self.image_token + text, add_special_tokens=False)[1:]

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)
