"""V and L: SigLIP's frozen image and text towers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal.cache import Cache
from hsclrl_lab.mmhal.examples import Example
from hsclrl_lab.mmhal.images import ImageSource, open_image
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.vlm import get_model_type, import_transformers

BATCH_SIZE = 16


class Encoders:
    """Embeddings have unit norm, and are returned on the CPU. With `cache_root` they are cached."""

    def __init__(
        self, settings: Settings, device: torch.device, cache_root: Path | None = None
    ) -> None:
        name = settings.verifier
        if get_model_type(name) != "siglip":
            raise UserError(f"--verifier {name} is not a SigLIP of a fixed resolution")
        transformers = import_transformers()
        self.name = name
        self.device = device
        dtype = settings.get_dtype()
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
        return self.compute_embeddings(
            keys, [example.image for example in examples], self.run_image_tower
        )

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Lines 3 and 4, t = L(T): [texts, W]."""
        return self.compute_embeddings(
            [f"text {text}" for text in texts], texts, self.run_text_tower
        )

    def run_image_tower(self, images: list[ImageSource]) -> Tensor:
        inputs = [self.image_processor(open_image(image), return_tensors="pt") for image in images]
        pixels = torch.cat([processed.pixel_values for processed in inputs]).to(
            self.device, self.model.dtype
        )
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    def run_text_tower(self, texts: list[str]) -> Tensor:
        """SigLIP was trained on lowercase text, padded to its full length.

        A longer text is split into windows of that length, and their embeddings are summed.
        """
        inputs = self.tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            return_overflowing_tokens=True,
            split_special_tokens=True,
            return_tensors="pt",
        )
        inputs = inputs.to(self.device)
        windows = self.model.get_text_features(input_ids=inputs.input_ids).pooler_output.float()
        sums = windows.new_zeros(len(texts), windows.shape[1])
        return sums.index_add(0, inputs.overflow_to_sample_mapping, windows)

    def compute_embeddings(self, keys: list[str], inputs: Sequence[Any], tower: Callable) -> Tensor:
        inputs_by_key = dict(zip(keys, inputs, strict=True))

        def run_tower(missing: list[str]) -> Iterator[tuple[str, Tensor]]:
            batches = list(batched(missing, BATCH_SIZE))
            for batch in tqdm(batches, "encoding", leave=False, disable=len(batches) < 4):
                with torch.no_grad():
                    outputs = tower([inputs_by_key[key] for key in batch]).float().cpu()
                for key, output in zip(batch, torch.nn.functional.normalize(outputs), strict=True):
                    yield key, output.clone()  # a view would be saved with its whole batch

        values = self.cache.get_values(keys, run_tower)
        return torch.stack([values[key] for key in keys]) if keys else torch.empty(0)
