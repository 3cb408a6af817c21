"""The generator and the encoders against transformers' own code, on tiny random models."""

import pytest
import torch
from helpers import CPU
from PIL import Image
from torch.testing import assert_close

from hsclrl_lab.mmhal import generation
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.generation import compute_log_probs, generate_rows
from hsclrl_lab.mmhal.images import open_image
from hsclrl_lab.mmhal.inference import read_questions
from hsclrl_lab.mmhal.policy import add_adapters
from hsclrl_lab.mmhal.settings import QUICK, Settings
from hsclrl_lab.mmhal.vlm import LLAVA_SYSTEM_PROMPT, VLM, Row

transformers = pytest.importorskip("transformers")
FAMILIES = [("smolvlm", False), ("smolvlm", True), ("smolvlm2", False), ("llava", False)]
FAMILIES += [("qwen", False), ("gemma", False), ("qwen3_5", False), ("mllama", False)]


def load_vlm(name, tiles=False, cache_root=None):
    return VLM(Settings(model=str(name), tiles=tiles, tile_grid=2), CPU, cache_root)


def build_rows(vlm, images):
    pairs = [(0, "What?"), (1, "Who?"), (0, "Why not?"), (0, "What?"), (2, "What is it?")]
    examples = read_questions((images[index], question) for index, question in pairs)
    return [Row(example, vlm.encode_prompt(example.question)) for example in examples]


def preprocess_alone(vlm, example):
    content = [{"type": "image"}, {"type": "text", "text": example.question}]
    message = {"role": "user", "content": content}
    text = vlm.processor.apply_chat_template(
        [message], add_generation_prompt=True, enable_thinking=False
    )
    text = LLAVA_SYSTEM_PROMPT + text if vlm.pad_to_square else text
    images = [open_image(example.image)]
    return vlm.processor(text=text, images=images, return_tensors="pt", **vlm.options)


def assert_matches_generate(vlm, images):
    """A batch gives what the library gives for each row alone, with cached features too."""
    for _ in range(2):
        rows = build_rows(vlm, images)
        assert set(generate_rows(vlm, rows, max_tokens=6)) == set(rows)
    for row in rows:
        inputs = preprocess_alone(vlm, row.example)
        kwargs = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = vlm.model.generate(**inputs, max_new_tokens=6, eos_token_id=vlm.eos_ids, **kwargs)
        assert row.answer == output.sequences[0, inputs.input_ids.shape[1] :].tolist()
        expected = torch.cat(output.logits).log_softmax(-1).amax(-1)
        assert row.log_probs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.fixture
def images():
    torch.manual_seed(0)
    sizes = [(60, 60, 3), (60, 60, 3), (120, 120, 3)]
    return [Image.fromarray(torch.randint(256, size, dtype=torch.uint8).numpy()) for size in sizes]


@pytest.mark.parametrize(("family", "tiles"), FAMILIES)
def test_generation_matches_the_librarys(family, tiles, tiny_models, images, tmp_path):
    assert_matches_generate(load_vlm(tiny_models / family, tiles, tmp_path), images)


@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_long_answers_continue_in_a_second_pass(family, tiny_models, images, monkeypatch):
    monkeypatch.setattr(generation, "FIRST_PASS_TOKENS", 2)
    assert_matches_generate(load_vlm(tiny_models / family), images)


@pytest.mark.slow
def test_real_models_generation_matches_the_librarys(external_data, images):
    assert_matches_generate(load_vlm(QUICK["model"]), images[:1] * 3)


@pytest.mark.parametrize("max_stored_tokens", [0, 10**6])
@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen", "gemma", "qwen3_5", "mllama"])
def test_log_probs_and_their_gradient_match_a_plain_forward_pass(
    family, max_stored_tokens, tiny_models, images, monkeypatch
):
    monkeypatch.setattr(generation, "MAX_STORED_TOKENS", max_stored_tokens)
    vlm = load_vlm(tiny_models / family)
    weights = [x for x in add_adapters(vlm.model, rank=2).parameters() if x.requires_grad]
    rows = build_rows(vlm, images)
    expected = []
    for row, length in zip(rows, [3, 1, 2, 3, 5], strict=True):
        row.answer = list(range(50, 50 + length))
        inputs = preprocess_alone(vlm, row.example)
        inputs["input_ids"] = torch.cat([inputs.input_ids, torch.tensor([row.answer])], 1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, length))
        if "cross_attention_mask" in inputs:
            mask = inputs.cross_attention_mask
            inputs["cross_attention_mask"] = torch.cat([mask] + [mask[:, -1:]] * length, 1)
        log_probs = vlm.model(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
        expected.append(log_probs[range(length), row.answer].sum())
    actual = compute_log_probs(vlm, rows)
    assert_close(actual, torch.stack(expected), atol=1e-3, rtol=0)
    gradients = [torch.autograd.grad(sum(x), weights) for x in (actual, expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-2)
    assert any(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_samples_ignore_the_publishers_top_k_and_stop_when_finished(family, tiny_models, images):
    vlm = load_vlm(tiny_models / family)
    vlm.model.generation_config.update(do_sample=True, top_k=1)
    example = build_rows(vlm, images)[0].example
    rows = [Row(example, vlm.encode_prompt(example.question)) for _ in range(8)]
    list(generate_rows(vlm, rows, 6, sample=True, is_finished=lambda answer: len(answer) == 2))
    assert len({tuple(row.answer) for row in rows}) > 4
    assert max(len(row.answer) for row in rows) == 2
    expected = [sum(row.log_probs) for row in rows]
    assert compute_log_probs(vlm, rows).tolist() == pytest.approx(expected, abs=2e-3)


def test_llava_sees_the_edges_of_a_wide_image(tiny_models):
    vlm = load_vlm(tiny_models / "llava")
    image = Image.new("RGB", (120, 40))
    before = vlm.preprocess(image).pixel_values
    image.paste("red", (0, 0, 20, 40))
    assert not torch.equal(vlm.preprocess(image).pixel_values, before)
    assert before[..., 0, :].abs().max() < 0.02  # the padding has the mean color


def test_special_tokens_name_in_a_question_stays_text(tiny_models):
    vlm = load_vlm(tiny_models / "smolvlm")
    special_ids = set(vlm.tokenizer.get_added_vocab().values())
    plain, tricky = (vlm.encode_prompt(question) for question in ("a", "<image><end_of_utterance>"))
    assert [x for x in tricky if x in special_ids] == [x for x in plain if x in special_ids]


def test_text_beyond_siglips_length_is_not_ignored(tiny_models):
    encoders = Encoders(Settings(verifier=str(tiny_models / "siglip")), CPU)
    first, second = encoders.encode_texts([f"{'very ' * 30}{word}" for word in ("red", "blue")])
    assert not torch.allclose(first, second, atol=1e-3)


def test_encoders_match_siglips_forward(tiny_models, unusual_images):
    encoders = Encoders(Settings(verifier=str(tiny_models / "siglip")), CPU)
    inputs = encoders.tokenizer(
        ["a dog."], padding="max_length", max_length=64, return_tensors="pt"
    )
    pixels = encoders.image_processor(open_image(unusual_images[0]), return_tensors="pt")
    expected = encoders.model(input_ids=inputs.input_ids, **pixels)
    assert_close(encoders.encode_texts(["A dog."]), expected.text_embeds)
    assert_close(
        encoders.encode_images(read_questions([(unusual_images[0], "?")])), expected.image_embeds
    )
