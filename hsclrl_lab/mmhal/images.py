"""Opening an image as a viewer shows it, and identifying it by its content."""

import hashlib
import warnings
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image

from hsclrl_lab.files import UserError

MAX_SIDE = 4096  # pixels; the models see at most half of that
# ImageOps.exif_transpose would also rewrite the other tags, and fails on an ill-typed one.
TRANSPOSITIONS = dict(zip((2, 4, 8, 3, 6, 5, 7), Image.Transpose, strict=True))
ImageSource = Path | Image.Image


def open_image(source: ImageSource | IO[bytes], max_side: int = MAX_SIDE) -> Image.Image:
    """Return an upright RGB image, white where transparent, of at most `max_side` a side."""
    try:
        if isinstance(source, Image.Image):
            return normalize_image(source, max_side)
        ignore = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with ignore, Image.open(source) as image:
            image.draft(None, (max_side, max_side))  # a JPEG decodes faster at a lower resolution
            return normalize_image(image, max_side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {source}: {error}") from error


def normalize_image(image: Image.Image, max_side: int) -> Image.Image:
    """Downscale early, since every conversion of a large image is another large copy."""
    image.load()
    orientation = read_orientation(image)
    if image.mode[0] in "IF":  # Pillow would clip high bit depths to white or to black
        image = convert_to_8_bits(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if max(image.size) > max_side:
        image = image.reduce(-(-max(image.size) // max_side))
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image if mode == "RGBA" else None)
    if orientation in TRANSPOSITIONS:
        return background.transpose(TRANSPOSITIONS[orientation])
    return background


def read_orientation(image: Image.Image) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # malformed EXIF raises many types; a viewer then shows the pixels as stored
        return None


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """The mode does not give the bit depth, so take the smallest that holds the image's levels."""
    if image.mode not in "IF":
        image = image.convert("I")
    extrema: Any = image.getextrema()
    if not 0 <= extrema[0] <= extrema[1] <= 65_535:
        raise ValueError(f"its levels must be from 0 to 65,535 in mode {image.mode}")
    max_level = next(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if extrema[1] <= 2**bits - 1)
    return image.point(lambda level: level * (255 / max_level) + 0.5).convert("L")


def hash_image(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
