"""The generator and the encoders against transformers' own code, on tiny random models."""

import pytest
import torch
from helpers import CPU
from PIL import Image
from torch.testing import assert_close

from hsclrl_lab import hardware
from hsclrl_lab.mmhal import generator
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.images import open_image
from hsclrl_lab.mmhal.inference import read_questions
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.mmhal.vlm import LLAVA_SYSTEM_PROMPT, VLM, get_model_dtype

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def short_drafts(fp32, monkeypatch):
    monkeypatch.setattr(generator, "MAX_DRAFT_TOKENS", 6)


def assert_matches_generate(name, tile_grid, images):
    """The tree of all prompts gives what the library gives for each alone."""
    vlm = VLM(name, tile_grid, CPU)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    examples = read_questions([(images[0], "What?"), (images[1], "Who?"), (images[0], "Why not?")])
    for example, generation in zip(
        examples, generator.generate_answers(vlm, examples), strict=True
    ):
        content = [{"type": "image"}, {"type": "text", "text": example.question}]
        message = {"role": "user", "content": content}
        text = vlm.processor.apply_chat_template([message], add_generation_prompt=True)
        text = LLAVA_SYSTEM_PROMPT + text if "llava" in str(name) else text
        images = [open_image(example.image)]
        inputs = vlm.processor(text=text, images=images, return_tensors="pt", **vlm.options)
        kwargs = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(
            **inputs, max_new_tokens=6, eos_token_id=list(vlm.eos_ids), **kwargs
        )
        draft = generation["completions"][0]
        assert draft["text"] == vlm.decode(output.sequences[0, inputs.input_ids.shape[1] :])
        expected = torch.cat(output.logits).log_softmax(-1).amax(-1)[: len(draft["log_probs"])]
        assert draft["log_probs"] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("family", "tile_grid"), [("smolvlm", 0), ("smolvlm", 2), ("smolvlm2", 0), ("llava", 0)]
)
def test_draft_matches_generate(family, tile_grid, tiny_models, unusual_images):
    assert_matches_generate(tiny_models / family, tile_grid, unusual_images)


@pytest.mark.slow
def test_real_models_draft_matches_generate(external_data, unusual_images):
    assert_matches_generate(Settings.model, 0, unusual_images)


def test_llava_sees_the_edges_of_a_wide_image(tiny_models):
    vlm = VLM(tiny_models / "llava", 0, CPU)
    image = Image.new("RGB", (120, 40))
    before = vlm.preprocess(image).pixel_values
    image.paste("red", (0, 0, 20, 40))
    assert not torch.equal(vlm.preprocess(image).pixel_values, before)
    assert before[..., 0, :].abs().max() < 0.02  # the padding has the mean color


def test_llava_loads_in_fp16_on_a_gpu_without_bf16(monkeypatch):
    cuda = torch.device("cuda")
    dtypes = [get_model_dtype(*x) for x in (("llava", cuda), ("llava", CPU), ("idefics3", cuda))]
    assert dtypes == [torch.float16, torch.float32, torch.float32]
    monkeypatch.setattr(hardware, "get_compute_dtype", lambda device: torch.bfloat16)
    assert get_model_dtype("llava", cuda) == torch.bfloat16


def test_special_tokens_name_in_a_question_stays_text(tiny_models):
    vlm = VLM(tiny_models / "smolvlm", 0, CPU)
    special_ids = set(vlm.tokenizer.get_added_vocab().values())
    plain, tricky = (vlm.encode_prompt(question) for question in ("a", "<image><end_of_utterance>"))
    assert [x for x in tricky if x in special_ids] == [x for x in plain if x in special_ids]


def test_cache_is_per_question_and_per_image_backend(
    tiny_models, unusual_images, tmp_path, monkeypatch
):
    def generate_batch(vlm, rows):
        generated.extend(example.question for row in rows for example in row)
        return original(vlm, rows)

    generated = []
    original = generator.generate_batch
    monkeypatch.setattr(generator, "generate_batch", generate_batch)
    vlm = VLM(tiny_models / "smolvlm", 0, CPU)
    a, b, c = read_questions((unusual_images[0], question) for question in "abc")
    first = generator.generate_answers(vlm, [a, b, a], tmp_path)
    assert generator.generate_answers(vlm, [c, b], tmp_path)[1] == first[1]
    assert generated == ["a", "b", "c"]
    image_processor = vlm.processor.image_processor
    image_processor.__class__ = type("OtherBackend", (type(image_processor),), {})
    generator.generate_answers(vlm, [a], tmp_path)
    assert generated == ["a", "b", "c", "a"]


def test_encoders_match_siglips_forward(tiny_models, unusual_images):
    encoders = Encoders(tiny_models / "siglip", CPU)
    inputs = encoders.tokenizer(
        ["a dog."], padding="max_length", max_length=64, return_tensors="pt"
    )
    pixels = encoders.image_processor(open_image(unusual_images[0]), return_tensors="pt")
    expected = encoders.model(input_ids=inputs.input_ids, **pixels)
    assert_close(encoders.encode_texts(["A dog."]), expected.text_embeds)
    assert_close(
        encoders.encode_images(read_questions([(unusual_images[0], "?")])), expected.image_embeds
    )
