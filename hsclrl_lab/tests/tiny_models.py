"""Random models that read bytes, of seven families for --model, a SigLIP and a judge."""

import copy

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

    save_gemma(directory / "gemma", directory / "judge", text)
    save_mllama(directory / "mllama", copy.deepcopy(tokenizer), text)
    save_qwen(directory, tokenizer, text)


def save_gemma(directory, tokenizer_directory, text):
    """Gemma 3 has a sliding window, which here is shorter than a prompt."""
    names = {"image_token": "<img>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_directory, extra_special_tokens=names
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    template = f"user\n<boi>{QUESTION}<end_of_utterance>model:"
    transformers.Gemma3Processor(images, tokenizer, template, 4).save_pretrained(directory)
    text = text | {"vocab_size": len(tokenizer), "head_dim": 8, "num_key_value_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text | {"sliding_window": 20},
        vision_config=SMALL | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(x) for name, x in names.items()},
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(directory)


def save_mllama(directory, tokenizer, text):
    """Llama 3.2 reads the image by cross-attention."""
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|image|>"]})
    images = transformers.MllamaImageProcessorPil(size={"height": 32, "width": 32})
    template = f"user\n<|image|>{QUESTION}<end_of_utterance>assistant:"
    transformers.MllamaProcessor(images, tokenizer, template).save_pretrained(directory)
    text = text | {"num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"attention_heads": 2, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    config = transformers.MllamaConfig(
        text_config=text | {"cross_attention_layers": [1]},
        vision_config=vision | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
        image_token_index=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    model = transformers.MllamaForConditionalGeneration(config)
    torch.nn.init.ones_(model.get_decoder().layers[1].cross_attn_attn_gate)  # 0 ignores the image
    model.save_pretrained(directory)


def save_qwen(directory, tokenizer, text):
    """Qwen2-VL has multimodal RoPE, and an image's token count depends on its size.

    Qwen3.5 also has layers of linear attention.
    """
    names = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": names})
    start_id, image_id, end_id, video_id = tokenizer.convert_tokens_to_ids(names)
    images = transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=112 * 112)
    template = f"user\n{''.join(names[:3])}{QUESTION}<end_of_utterance>\nassistant\n{{{{ '' }}}}"
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, template).save_pretrained(
        directory / "qwen"
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = text | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "rope_parameters": rope}
    text |= {"bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2}
    token_ids = {"image_token_id": image_id, "video_token_id": video_id}
    token_ids |= {"vision_start_token_id": start_id, "vision_end_token_id": end_id}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision | {"embed_dim": 16}, **token_ids
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(directory / "qwen")

    videos = transformers.Qwen3VLVideoProcessor()
    template += "{{ '' if enable_thinking is false else '<think>' }}"
    transformers.Qwen3VLProcessor(images, tokenizer, videos, template).save_pretrained(
        directory / "qwen3_5"
    )
    text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    text |= {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision |= {"intermediate_size": 16, "out_hidden_size": 16, "patch_size": 14}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **token_ids)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(directory / "qwen3_5")
