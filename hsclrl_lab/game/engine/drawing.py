"""Crafter's 64x64 frame, pixel for pixel, from a table of prerendered tiles."""

from functools import cache
from typing import Any

import numpy as np
from crafter import constants, engine
from PIL import Image

from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.rng import sample_uniforms
from hsclrl_lab.game.engine.world import DAYLIGHT, MATERIALS, SPRITES, World, get_tile

TILE = 7  # pixels
VIEW_RADIUS_X = 4  # tiles that the player sees to each side
VIEW_RADIUS_Y = 3
WIDTH = TILE * (2 * VIEW_RADIUS_X + 1)
HEIGHT = TILE * (2 * VIEW_RADIUS_Y + 1)
# Crafter's night uses Image.blend, which rounds from Pillow 13.1 on, and truncates in older ones.
BLENDED = Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.6)
ROUNDING = np.float32(0.5 if BLENDED.getpixel((0, 0)) else 0)
Assets = tuple[np.ndarray, np.ndarray, np.ndarray, np.float32]  # tiles, items, vignette, rounding


@cache
def load_assets() -> Assets:
    """Let Crafter render every material under every sprite, and every item at every count."""
    textures = engine.Textures(constants.root / "assets")
    unit = np.array((TILE, TILE))
    tiles = np.full((len(MATERIALS), len(SPRITES), TILE, TILE, 3), 127, np.uint8)
    for row, material in zip(tiles[1:], constants.materials, strict=True):
        for tile, sprite in zip(row, SPRITES, strict=True):
            engine._draw(tile, (0, 0), textures.get(material, unit))
            if sprite != "none":
                engine._draw_alpha(tile, (0, 0), textures.get(sprite, unit))
    item_view = engine.ItemView(textures, (1, 1))
    items = np.array([[item_view({item: n}, unit) for n in range(10)] for item in constants.items])
    vignette = engine.LocalView._vignette(None, (WIDTH, HEIGHT), 0.5)
    packed = (tiles @ (1 << np.arange(0, 24, 8))).astype(np.int32)  # a pixel as one integer
    # Crafter indexes [x, y], and a frame is [y, x].
    rows = items.swapaxes(2, 3).reshape(*items.shape[:3], -1)
    return packed.swapaxes(2, 3).copy(), rows, vignette.T.ravel(), ROUNDING


@jit
def render_frame(world: World, image: np.ndarray, assets: Assets) -> None:
    """Write crafter.Env.render() to `image` [64, 64, 3], consuming the same random samples."""
    tiles, items, vignette, rounding = assets
    scene = np.empty((HEIGHT, WIDTH), np.int32)
    for row, column in np.ndindex(2 * VIEW_RADIUS_Y + 1, 2 * VIEW_RADIUS_X + 1):
        material, sprite = get_tile(
            world, world.x + column - VIEW_RADIUS_X, world.y + row - VIEW_RADIUS_Y
        )
        for y in range(TILE):
            for x in range(TILE):
                scene[row * TILE + y, column * TILE + x] = tiles[material, sprite, y, x]
    apply_lighting(world, scene.ravel(), vignette, rounding)
    frame = image.reshape(64, 64 * 3)
    for y in range(HEIGHT):
        for x in range(WIDTH):
            for channel in range(3):
                frame[y, 3 * x + channel] = scene[y, x] >> 8 * channel
    for item in range(len(items)):
        top = HEIGHT + item // 9 * TILE
        left = item % 9 * TILE
        amount = world.inventory[item]
        for y in range(TILE):
            for x in range(3 * TILE):
                frame[top + y, 3 * left + x] = items[item, amount, y, x]


@jit
def apply_lighting(
    world: World, scene: np.ndarray, vignette: np.ndarray, rounding: np.float32
) -> None:
    """LocalView._light and _sleep, rounding wherever they and Pillow round."""
    daylight = DAYLIGHT[world.step]

    def unpack_rgb(pixel: int) -> tuple[Any, Any, Any]:
        return np.int32(pixel & 255), np.int32(pixel >> 8 & 255), np.int32(pixel >> 16)

    def compute_luma(red: int, green: int, blue: int) -> Any:
        return np.int32(19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16

    def blend_channel(day: int, night: int, luma: Any, tint: int) -> Any:
        desaturated = np.int32(luma + np.float32(0.4) * (np.float32(night) - luma) + rounding)
        return np.int32(daylight * day + (1 - daylight) * (0.5 * np.int32(desaturated + tint)))

    night = scene.copy()
    if daylight < 0.5:
        noise = sample_uniforms(world, len(scene)).reshape(WIDTH, HEIGHT).T.ravel()
        for i in range(len(scene)):
            mask = 2 * (0.5 - daylight) * vignette[i]
            fog = mask * (32 + 95 * noise[i])
            r, g, b = unpack_rgb(scene[i])
            r = np.int32((1 - mask) * r + fog)
            g = np.int32((1 - mask) * g + fog)
            b = np.int32((1 - mask) * b + fog)
            night[i] = r | g << 8 | b << 16
    for i in range(len(scene)):
        red, green, blue = unpack_rgb(scene[i])
        r, g, b = unpack_rgb(night[i])
        luma = np.float32(np.int32(compute_luma(r, g, b)))
        r = blend_channel(red, r, luma, 0)
        g = blend_channel(green, g, luma, 16)
        b = blend_channel(blue, b, luma, 64)
        scene[i] = r | g << 8 | b << 16
    if world.sleeping:
        for i in range(len(scene)):
            red, green, blue = unpack_rgb(scene[i])
            level = compute_luma(red, green, blue) // 2
            scene[i] = level | level << 8 | level + 8 << 16
