import itertools
import json
import os
import signal
from pathlib import Path

import pytest
from helpers import SHORT_RUN, TINY
from PIL import Image

import train_crafter
from hsclrl_lab.mmhal.coco import VQA_FILES
from hsclrl_lab.runs.trainer import Trainer


@pytest.fixture
def external_data():
    """Public data that the project does not ship; see "Tests" in docs/usage.md."""
    if "HSCLRL_TEST_DATA" not in os.environ:
        pytest.skip("set HSCLRL_TEST_DATA to run this")
    return Path(os.environ["HSCLRL_TEST_DATA"]).resolve()


@pytest.fixture
def get_error():
    """Call a script's main with bad input. Return the one-line message that it exits with."""

    def get_error(main, *arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        assert exit_info.value.code.startswith("error: ")
        assert "\n" not in exit_info.value.code
        return exit_info.value.code

    return get_error


@pytest.fixture(scope="session")
def coco_directory(tmp_path_factory):
    """Ten photos of a dog and a bus, or of a cat, in COCO's layout and with VQA's two files."""
    directory = tmp_path_factory.mktemp("coco")
    (directory / "val2017").mkdir()
    (directory / "annotations").mkdir()
    names = ["dog", "bus", "cat", "pizza", "umbrella"]
    labels = {
        "categories": [{"id": i, "name": n} for i, n in enumerate(names)],
        "images": [],
        "annotations": [],
    }
    captions = []
    questions = []
    answers = []
    for index in range(10):
        path = directory / f"val2017/{index}.jpg"
        Image.new("RGB", (100, 100), (25 * index, 0, 0)).save(path)
        record = {"file_name": path.name, "coco_url": f"/val2017/{path.name}"}
        labels["images"].append({"id": index, **record})
        labels["annotations"].append({"image_id": index, "category_id": 2 * (index % 2), "area": 9})
        captions.append({"image_id": index, "caption": "A street" if index % 2 else "A red bus"})
        question = f"What is by the {names[2 * (index % 2)]} in photo {index}?"
        questions.append({"image_id": index, "question_id": index, "question": question})
        answers.append({"question_id": index, "multiple_choice_answer": "brown"})
    (directory / "synonyms.txt").write_text("person, man\ndog\ncat\nbus\n")
    (directory / VQA_FILES[0]).write_text(json.dumps({"questions": questions}))
    (directory / VQA_FILES[1]).write_text(json.dumps({"annotations": answers}))
    (directory / "annotations/instances_val2017.json").write_text(json.dumps(labels))
    (directory / "annotations/captions_val2017.json").write_text(
        json.dumps({"annotations": captions})
    )
    return directory


@pytest.fixture(scope="session")
def unusual_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees
    Image.new("RGB", (40, 20), "blue").save(directory / "rotated.jpg", exif=exif)
    Image.new("RGB", (4000, 3000), "green").save(directory / "large.jpg")
    Image.new("L", (30, 30), 100).save(directory / "grey.png")
    Image.new("I;16", (30, 30), 25_700).save(directory / "deep.png")
    Image.new("CMYK", (30, 30), (0, 255, 255, 0)).save(directory / "cmyk.jpg")
    Image.new("RGBA", (30, 30), (0, 0, 0, 0)).save(directory / "transparent.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    pytest.importorskip("transformers")
    from tiny_models import save_models

    directory = tmp_path_factory.mktemp("models")
    save_models(directory)
    return directory


@pytest.fixture
def interrupt_after(monkeypatch):
    """Call a script's main, and interrupt it after `update_count` updates, as Ctrl-C does."""

    def interrupt_after(update_count, main, *arguments):
        def append_log(self, name, rows):
            original(self, name, rows)
            if name == "log.jsonl" and next(counter) == update_count:
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

        original = Trainer.append_log
        counter = itertools.count(1)
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(Trainer, "append_log", append_log)
            main(list(map(str, arguments)))

    return interrupt_after


@pytest.fixture(scope="session")
def crafter_run(tmp_path_factory):
    """The directory of a small finished run."""
    run_directory = tmp_path_factory.mktemp("déjà vu")
    train_crafter.main([*SHORT_RUN, "--out", str(run_directory)])
    return run_directory


@pytest.fixture(scope="session")
def caption_run(tmp_path_factory):
    """The same, of the caption agent."""
    run_directory = tmp_path_factory.mktemp("caption")
    train_crafter.main([*TINY, "--preset=caption", "--steps=1024", f"--out={run_directory}"])
    return run_directory
