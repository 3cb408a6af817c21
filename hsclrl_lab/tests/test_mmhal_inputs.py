"""Images, triples, COCO's examples, splits and the cache. None of it needs a model."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from PIL import Image, ImageSequence

from hsclrl_lab import files, hardware
from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal import coco
from hsclrl_lab.mmhal.cache import Cache
from hsclrl_lab.mmhal.data import build_policy_set, split_examples
from hsclrl_lab.mmhal.examples import Example, read_triples
from hsclrl_lab.mmhal.grading import grade_answer
from hsclrl_lab.mmhal.images import hash_image, open_image
from hsclrl_lab.mmhal.inference import read_questions


def test_false_premise_is_a_real_question_about_a_photo_without_its_subject(coco_directory):
    vqa = coco.read_vqa(coco_directory)
    photos = coco.read_photos(coco_directory, 10)
    examples = [x for photo in photos for x in coco.build_examples(photo, vqa[photo.id])]
    examples += coco.build_false_premises(examples, examples)
    assert examples[0].present == {"dog", "bus"}  # no box has the bus, but a caption does
    human, false = ([x for x in examples if x.kind == kind] for kind in ("human", "false premise"))
    assert [x.question for x in false] == [x.question for x in human]
    for example in false:
        assert example.question.split()[4] in example.absent
        grades = [grade_answer(example, x) for x in (example.answer, "It is brown.")]
        assert grades == ["correct", "incorrect"]


def test_pi_trains_on_no_wording_of_a_held_out_false_premise(coco_directory):
    def build_photo(photo, *questions):
        return coco.build_examples(photo, [(question, "Red.") for question in questions])

    dog, cat, other_dog, other_cat = coco.read_photos(coco_directory, 4)
    held_out = build_photo(dog, "What color is the dog?") + build_photo(cat)
    training = build_photo(other_dog, "what color is the dog", "Where is the dog?", "Why?")
    splits = {"test": held_out, "validation": [], "verifier": []}
    examples = build_policy_set(splits | {"policy": training + build_photo(other_cat)})
    assert [(x.question, x.kind) for x in examples if x.kind != "general"] == [
        ("Where is the dog?", "human"),
        ("Why?", "human"),
        ("Where is the dog?", "false premise"),
    ]
    assert len({x.image_hash for x in examples if x.kind == "general"}) == 2


def test_split_of_a_photo_does_not_depend_on_the_other_photos():
    examples = [Example(Path(), files.compute_digest(b"%d" % n), "What?") for n in range(2000)]
    full = split_examples(examples * 2, max_policy_photos=100)
    assert [round(len(x) / 4000, 1) for x in full.values()] == [0.2, 0.1, 0.1, 0.6]
    assert len(full["policy"]) == 200
    subset = split_examples(examples[500:900][::-1], max_policy_photos=7)
    for name in ("test", "validation"):
        assert set(subset[name]) == set(full[name]) & set(examples[500:900])


def test_hash_follows_the_files_content(coco_directory, tmp_path):
    first, second = sorted(coco_directory.glob("val2017/*"))[:2]
    path = Path(shutil.copy(first, tmp_path / "a.jpg"))
    assert hash_image(path) == hash_image(first)
    shutil.copy(second, path)
    assert hash_image(path) == hash_image(second) != hash_image(first)


@pytest.mark.parametrize(
    "corrupt", [lambda x: b"", lambda x: x[:-5], lambda x: x[:80] + b"?" + x[81:]]
)
def test_corrupt_cache_entry_is_computed_again(corrupt, tmp_path):
    def compute(keys):
        computed.extend(keys)
        return [(key, [len(key)] * 9) for key in keys]

    computed = []
    cache = Cache(tmp_path, torch.nn.Linear(1, 1))
    cache.get_values(["a"], compute)
    (path,) = tmp_path.glob("*/*")
    cache.get_values(["a", "bb"], compute)
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.get_values(["a", "bb"], compute) == {"a": [1] * 9, "bb": [2] * 9}
    assert computed == ["a", "bb", "a"]


def test_photos_open_as_a_viewer_shows_them(unusual_images):
    photos = {path.stem: open_image(path) for path in unusual_images}
    assert {photo.mode for photo in photos.values()} == {"RGB"}
    assert photos["rotated"].size == (20, 40)
    corners = {name: photo.getpixel((0, 0)) for name, photo in photos.items()}
    assert corners["transparent"] == (255, 255, 255)
    assert corners["grey"] == corners["deep"] == (100, 100, 100)
    assert corners["cmyk"] == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(
    ("mode", "white"), [("I", 255), ("F", 255), ("I;16", 1023), ("I;16", 4095)]
)
def test_levels_that_fill_only_a_part_of_the_mode_are_not_black(mode, white):
    image = Image.new(mode, (2, 1), white)
    image.putpixel((0, 0), white // 3)
    assert np.array(open_image(image))[0, :, 0].tolist() == [85, 255]


def test_each_frame_of_an_animation_is_its_own_image(tmp_path):
    frames = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    with Image.open(tmp_path / "a.gif") as animation:
        examples = read_questions((frame, "What?") for frame in ImageSequence.Iterator(animation))
    assert [x.image.getpixel((0, 0)) for x in examples] == [(255, 0, 0), (0, 0, 255)]
    assert examples[0] != examples[1]


@pytest.mark.parametrize("name", ["cuda:99", torch.device("cuda", 99), "gpu", "mps"])
def test_device_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match="device"):
        hardware.prepare_device(name)


def test_high_bit_depths_and_an_ill_typed_exif_tag(tmp_path):
    grey = {"a.pgm": ("I", 25_700), "b.tif": ("F", 100 / 255), "c.tif": ("I;16B", 25_700)}
    for name, (mode, level) in grey.items():
        pixels = np.full((4, 4), level, {"I": "<i4", "F": "<f4", "I;16B": ">u2"}[mode])
        Image.frombytes(mode, (4, 4), pixels.tobytes()).save(tmp_path / name)
        assert open_image(tmp_path / name).getpixel((0, 0)) == (100, 100, 100)
    orientation = (0x112, 3, 1, b"\6")
    resolution_as_text = (0x11A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.new("RGB", (4, 2)).save(tmp_path / "d.jpg", exif=exif)
    assert open_image(tmp_path / "d.jpg").size == (2, 4)


TRIPLE = {"image": "café.png", "question": "Où ?", "answer": "Ici", "hallucination": "Là"}


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "\ufeff{0}\r\n\r\n  \r\n{0}"])
def test_triples_file_may_have_a_bom_crlf_and_blank_lines(layout, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "café.png")
    (tmp_path / "t.jsonl").write_bytes(
        layout.format(json.dumps(TRIPLE, ensure_ascii=False)).encode()
    )
    read = [
        (t.image.name, t.question, t.answer, t.hallucination)
        for t in read_triples(tmp_path / "t.jsonl", True)
    ]
    assert read == [tuple(TRIPLE.values())] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(TRIPLE | {"answer": None}), '"answer" is missing'),
        (json.dumps(TRIPLE | {"answer": float("nan")}), '"answer" is missing'),
        (json.dumps(TRIPLE | {"image": "gone.jpg"}), "gone.jpg"),
        (json.dumps(TRIPLE | {"image": "t.jsonl"}), "cannot read the image"),
        (json.dumps(TRIPLE | {"image": "half.jpg"}), "truncated"),
        (json.dumps(TRIPLE | {"answer": "Là"}), "are the same"),
        (json.dumps(TRIPLE | {"question": "?" * 1001}), "longer than 1,000"),
        ("{oops", "not JSON"),
        (json.dumps(TRIPLE).replace("caf", r"photos\tree"), "backslash"),
        (json.dumps(TRIPLE).replace("caf", r"photos\caf"), "backslash"),
    ],
)
def test_bad_triple_is_reported_with_its_line(line, cause, tmp_path, unusual_images):
    (tmp_path / "half.jpg").write_bytes(
        unusual_images[0].with_name("large.jpg").read_bytes()[:50_000]
    )
    Image.new("RGB", (4, 4)).save(tmp_path / "café.png")
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(TRIPLE)}\n\n{line}\n")
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        read_triples(tmp_path / "t.jsonl", True)


def test_json_array_is_reported_as_such(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([TRIPLE], indent=1))
    with pytest.raises(UserError, match="is a JSON array"):
        read_triples(tmp_path / "t.json", True)


def test_number_is_read_as_text_and_a_reference_is_optional_for_evaluation(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "café.png")
    records = [TRIPLE | {"answer": 3}, {"image": "café.png", "question": "What?", "answer": None}]
    (tmp_path / "t.jsonl").write_text("\r".join(map(json.dumps, records)))
    assert [x.answer for x in read_triples(tmp_path / "t.jsonl", False)] == ["3", ""]


def test_overlong_line_is_rejected_before_it_is_read_whole(tmp_path):
    with (tmp_path / "t.jsonl").open("wb") as file:
        file.truncate(800_000_000)  # sparse
    with pytest.raises(UserError, match="line 1: over 10,000,000 bytes"):
        read_triples(tmp_path / "t.jsonl", True)


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"MM\0+\1"])
def test_png_with_malformed_exif_opens(exif, tmp_path):
    Image.new("RGB", (4, 2), "red").save(tmp_path / "a.png", exif=exif)
    assert open_image(tmp_path / "a.png").getpixel((3, 1)) == (255, 0, 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets RLIMIT_AS")
@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_169_megapixel_png_opens_within_2_gb(mode, tmp_path):
    Image.new(mode, (13_000, 13_000)).save(tmp_path / "a.png", compress_level=1)
    code = """import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from hsclrl_lab.mmhal.images import open_image
assert open_image("a.png").size == (3250, 3250)"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-Werror", "-c", code], cwd=tmp_path, env=env, check=True)
