"""A SmolVLM or a LLaVA whose language model runs on a Tree."""

import torch

from hsclrl_lab.files import UserError
from hsclrl_lab.migrations.selector.tree import attend
from hsclrl_lab.mmhal.images import ImageSource, open_image
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.vlm import SMOLVLM_TYPES, VLM, get_model_type, import_transformers


class TreeVLM(VLM):
    def __init__(self, settings: Settings, device: torch.device) -> None:
        if get_model_type(settings.model) not in (*SMOLVLM_TYPES, "llava"):
            raise UserError(f"--model {settings.model} is not a SmolVLM, a SmolVLM2 or a LLaVA-1.5")
        super().__init__(settings, device)
        self.text_model = self.model.get_decoder()
        import_transformers().AttentionInterface.register("tree", attend)
        self.text_model.set_attn_implementation("tree")

    def embed_image(self, image: ImageSource) -> torch.Tensor:
        """Return the input embeddings of the prefix: [tokens, width]."""
        inputs = self.preprocess(open_image(image))
        pixels = {name: x for name, x in inputs.items() if name.startswith("pixel")}
        features = torch.cat(list(self.model.get_image_features(**pixels).pooler_output))
        token_ids = inputs.input_ids[0]
        embeddings = self.text_model.embed_tokens(token_ids)
        embeddings[token_ids == self.model.config.image_token_id] = features
        return embeddings
