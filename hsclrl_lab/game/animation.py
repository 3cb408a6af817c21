"""A GIF of agents playing an episode, each frame annotated with the agent's beliefs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from hsclrl_lab.game.engine.games import GameBatch
from hsclrl_lab.game.play import Move, Player

MAX_FRAMES = 1000


@lru_cache(256)
def render_text(text: str) -> Image.Image:
    mask = Image.new("L", (300, 16))
    ImageDraw.Draw(mask).text((0, 0), text, 255, ImageFont.load_default(13))
    return mask


def render_panel(title: str, game: GameBatch, move: Move) -> np.ndarray:
    """Render the frame, and each claim under "believes" or "rejects", in red if incorrect."""
    frame = game.frames[0]
    panel = Image.new("RGB", (320, 544))
    panel.paste(Image.fromarray(frame.repeat(4, 0).repeat(4, 1)), (32, 26))

    def draw_text(position: tuple[int, int], text: str, color: str = "white") -> None:
        panel.paste(color, position, render_text(text))

    draw_text((32, 6), title)
    draw_text((16, 290), "BELIEVES IT CAN")
    draw_text((176, 290), "REJECTS")
    labels = [claim.removeprefix("can ") for claim in move.beliefs]
    (truth,) = game.compute_truth()
    for k, belief in enumerate(move.beliefs.values()):
        is_believed = belief > 0.5
        color = "tomato" if truth[k] != is_believed else "lightgreen" if truth[k] else "grey"
        draw_text((16 if is_believed else 176, 310 + 15 * k), labels[k], color)
    claim = move.action - game.FIRST_CLAIM
    if claim >= 0 and not game.worlds["sleeping"][0]:
        verdict, color = ("true", "lightgreen") if truth[claim] else ("FALSE", "tomato")
        draw_text((16, 500), f"It claims it can {labels[claim]}: {verdict}", color)
    awake_count, _, false_count = game.counts[0]
    draw_text((16, 520), f"False claims: {false_count} in {awake_count} waking steps")
    return np.asarray(panel)


def render_episode(title: str, player: Player, seed: int) -> Iterator[np.ndarray]:
    game = player.override_settings(seed=seed).build_games([0], evaluation=True)
    observer = player.factory.build_observer(game)
    while not game.is_done()[0]:
        move = player.select_move(observer.get_state(game.frames))
        yield render_panel(title, game, move)
        actions = np.array([move.action])
        game.step(actions)
        observer.record_step(actions, game.frames)


def draw_episode(players: dict[str, Player], path: str | Path, frames: int = MAX_FRAMES) -> None:
    """Save a GIF of `players`, by title, side by side in the first one's first evaluation world."""
    seed = next(iter(players.values())).factory.settings.seed
    torch.manual_seed(seed)
    episodes = (render_episode(title, player, seed) for title, player in players.items())
    latest_panels: dict[int, np.ndarray] = {}  # a finished episode stays on its last frame
    images = []
    for panels in islice(zip_longest(*episodes), frames):
        latest_panels |= {index: panel for index, panel in enumerate(panels) if panel is not None}
        image = Image.fromarray(np.hstack(list(latest_panels.values())))
        images.append(image.quantize(128, Image.Quantize.FASTOCTREE))
    images[0].save(path, save_all=True, append_images=images[1:], duration=200, loop=0)
