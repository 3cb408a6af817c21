"""V and L: SigLIP's frozen image and text towers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.cache import Cache
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import ImageSource, open_image
from hsclrl_lab.mmhal.vlm import get_model_type, import_transformers

BATCH_SIZE = 16


class Encoders:
    """Embeddings have unit norm, and are returned on the CPU. With `cache_root` they are cached."""

    def __init__(self, name: str, device: torch.device, cache_root: Path | None = None) -> None:
        if get_model_type(name) != "siglip":
            raise UserError(f"--verifier {name} is not a SigLIP of a fixed resolution")
        transformers = import_transformers()
        self.name = name
        self.device = device
        dtype = hardware.get_compute_dtype(device)
        self.model = transformers.SiglipModel.from_pretrained(name, dtype=dtype).to(device)
        self.image_processor = transformers.SiglipImageProcessorPil.from_pretrained(name)
        context = [self.image_processor.to_json_string()]
        self.cache = Cache(cache_root, self.model, context)

    @cached_property
    def tokenizer(self) -> Any:
        """It is slow to load, and a trained verifier holds its objects' embeddings."""
        return import_transformers().AutoTokenizer.from_pretrained(self.name)

    def encode_images(self, examples: Sequence[Example]) -> Tensor:
        """Line 2, v = V(I): [examples, W]."""
        keys = [f"image {example.image_hash}" for example in examples]
        return self.compute_embeddings(keys, [x.image for x in examples], self.run_image_tower)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Lines 3 and 4, t = L(T): [texts, W]."""
        return self.compute_embeddings([f"text {x}" for x in texts], texts, self.run_text_tower)

    def run_image_tower(self, images: list[ImageSource]) -> Tensor:
        inputs = [self.image_processor(open_image(image), return_tensors="pt") for image in images]
        pixels = torch.cat([x.pixel_values for x in inputs]).to(self.device, self.model.dtype)
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    def run_text_tower(self, texts: list[str]) -> Tensor:
        """SigLIP was trained on lowercase text, padded to its full length."""
        inputs = self.tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            split_special_tokens=True,
            return_tensors="pt",
        )
        return self.model.get_text_features(
            input_ids=inputs.input_ids.to(self.device)
        ).pooler_output

    def compute_embeddings(self, keys: list[str], inputs: Sequence[Any], tower: Callable) -> Tensor:
        inputs_by_key = dict(zip(keys, inputs, strict=True))

        def run_tower(missing: list[str]) -> Iterator[tuple[str, list[float]]]:
            batches = list(batched(missing, BATCH_SIZE))
            for batch in tqdm(batches, "encoding", leave=False, disable=not self.cache.directory):
                with torch.no_grad():
                    outputs = tower([inputs_by_key[key] for key in batch]).float()
                yield from zip(batch, torch.nn.functional.normalize(outputs).tolist(), strict=True)

        embeddings = []
        for chunk in batched(keys, 64 * BATCH_SIZE):  # lists of floats take 8 times the memory
            values = self.cache.get_values(chunk, run_tower)
            embeddings.append(torch.tensor([values[key] for key in chunk]))
        return torch.cat(embeddings)
