"""Random models that read bytes, one of each family that --model takes, a SigLIP and a judge."""

import tokenizers
import torch
import transformers

SPECIAL = "<pad> <|im_start|> <end_of_utterance> <fake_token_around_image> <global-img> <image>"
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 2}
QUESTION = "{{ messages[0].content[1].text }}"
SMOLVLM_TEMPLATE = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
LLAVA_TEMPLATE = f"USER: <image>\n{QUESTION} ASSISTANT:"


def save_models(directory):
    torch.manual_seed(0)
    bytes_only = tokenizers.ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([], special_tokens=SPECIAL.split() + TILES)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only._tokenizer,
        pad_token="<pad>",
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
    )
    text = SMALL | {"vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.3}
    entailment = transformers.BertConfig(**text, num_labels=3)
    transformers.BertForSequenceClassification(entailment).save_pretrained(directory / "judge")
    tokenizer.save_pretrained(directory / "judge")

    vision = SMALL | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
    config = transformers.SiglipConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": 2}, vision_config=vision
    )
    transformers.SiglipModel(config).save_pretrained(directory / "siglip")
    transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(
        directory / "siglip"
    )
    tokenizer.save_pretrained(directory / "siglip")

    parts = {
        "text_config": text | {"model_type": "llama", "num_key_value_heads": 1},
        "vision_config": vision,
        "image_token_id": 5,
        "pad_token_id": 0,
    }
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    smolvlm = transformers.Idefics3Processor(images, tokenizer, 4, SMOLVLM_TEMPLATE)
    for name, family in (("smolvlm", "Idefics3"), ("smolvlm2", "SmolVLM")):
        config = getattr(transformers, f"{family}Config")(**parts)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(
            directory / name
        )
        smolvlm.save_pretrained(directory / name)

    tokenizer.add_bos_token = True  # LLaVA's template leaves that to its tokenizer
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images, tokenizer, 8, "default", LLAVA_TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(directory / "llava")
    config = transformers.LlavaConfig(**parts)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(directory / "llava")
