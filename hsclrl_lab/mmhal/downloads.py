"""Downloading the data sets. A file gets its final name only once it is complete."""

import io
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePath
from typing import Any
from urllib.request import urlopen

from filelock import FileLock
from tqdm import tqdm

from hsclrl_lab.files import UserError, atomic_write
from hsclrl_lab.mmhal.coco import VQA_FILES
from hsclrl_lab.mmhal.images import open_image

MMHAL = "Shengcao1006/MMHal-Bench"
COCO_URL = "http://images.cocodataset.org/annotations/annotations_trainval2017.zip"
VQA_URL = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/{}_Val_mscoco.zip"
CHAIR_URL = "https://raw.githubusercontent.com/LisaAnne/Hallucination/master/data/synonyms.txt"
LOCAL_HINT = "--mmhal, --coco, --vqa and --chair take local copies"
RETRIES = 5


def download_bytes(url: str) -> io.BytesIO:
    """Retry with exponential backoff. huggingface_hub's client would obey HF_HUB_OFFLINE."""
    for attempt in range(RETRIES + 1):
        time.sleep(2**attempt // 2)
        try:
            with urlopen(url, timeout=60) as response:
                return io.BytesIO(response.read())
        except (OSError, HTTPException, ValueError) as error:
            message = f"cannot download {url}: {error!r}. {LOCAL_HINT}"
    raise UserError(message)


def extract_archive(get_archive: Callable[[], Any], output_directory: Path, *prefixes: str) -> Path:
    """Extract the members whose names start with one of `prefixes`. The last one names a file."""
    if (output_directory / prefixes[-1]).exists():
        return output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(output_directory / ".lock"):  # of two runs, the second waits for the first
        if not (output_directory / prefixes[-1]).exists():
            tqdm.write(f"Downloading {output_directory / prefixes[-1]}")
            try:
                with zipfile.ZipFile(get_archive()) as archive:
                    files = [member.filename for member in archive.filelist if not member.is_dir()]
                    if prefixes[-1] not in files:
                        missing = output_directory / prefixes[-1]
                        raise UserError(f"the download has no {missing}. {LOCAL_HINT}")
                    for name in (n for start in prefixes for n in files if n.startswith(start)):
                        path = output_directory.joinpath(
                            *(p for p in PurePath(name).parts if p != "..")
                        )
                        with atomic_write(path) as file:
                            file.write(archive.read(name))
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise UserError(
                    f"the download for {output_directory} is not a valid zip: {error}"
                ) from error
    return output_directory


def fetch_mmhal(data_directory: Path) -> Path:
    def get_archive() -> str:
        from huggingface_hub import hf_hub_download

        try:
            return hf_hub_download(MMHAL, "test_data.zip", repo_type="dataset")
        except Exception as error:
            raise UserError(f"cannot download {MMHAL}: {error}. {LOCAL_HINT}") from error

    return extract_archive(
        get_archive, data_directory / "mmhal", "images/", "response_template.json"
    )


def fetch_coco_labels(data_directory: Path) -> Path:
    prefixes = (f"annotations/{name}_val2017.json" for name in ("captions", "instances"))
    return extract_archive(partial(download_bytes, COCO_URL), data_directory / "coco", *prefixes)


def fetch_vqa(data_directory: Path) -> Path:
    for part, name in zip(("Questions", "Annotations"), VQA_FILES, strict=True):
        extract_archive(partial(download_bytes, VQA_URL.format(part)), data_directory / "vqa", name)
    return data_directory / "vqa"


def fetch_chair_words(data_directory: Path) -> Path:
    path = data_directory / "chair" / "synonyms.txt"
    if not path.exists():
        content = download_bytes(CHAIR_URL).getvalue()
        if not content.startswith(b"person"):  # such as a proxy's HTML page
            raise UserError(f"{CHAIR_URL} did not return the word list. {LOCAL_HINT}")
        with atomic_write(path) as file:
            file.write(content)
    return path


def fetch_photos(urls: Mapping[Path, str]) -> None:
    """A photo that fails does not stop the others, and is retried after them."""
    failed: list[Path] = []

    def fetch_photo(path: Path) -> None:
        if not path.exists():
            photo = download_bytes(urls[path])
            try:
                open_image(photo, max_side=64)
            except UserError as error:  # such as a proxy's HTML page
                raise UserError(f"{urls[path]} did not return an image. {LOCAL_HINT}") from error
            with atomic_write(path) as file:
                file.write(photo.getbuffer())

    def try_fetch_photo(path: Path) -> None:
        try:
            if len(failed) < 16:  # past that, the network is down
                fetch_photo(path)
        except UserError:
            failed.append(path)

    missing = [path for path in urls if not path.exists()]
    if missing:
        with ThreadPoolExecutor(8) as executor:
            list(tqdm(executor.map(try_fetch_photo, missing), "COCO photos", len(missing)))
    for path in missing:
        fetch_photo(path)
