"""The agent of --preset no-caption in formats 5 and 6, which trained on the rules' labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from crafter import constants
from torch import Tensor, nn

from hsclrl import State, layer_init, list_texts
from hsclrl_lab.game.agent import build_mlp, build_pooling_weights
from hsclrl_lab.game.caption.agent import build_zero_init_head
from hsclrl_lab.game.caption.encoders import CaptionEncoder, TextEncoder
from hsclrl_lab.game.caption.games import CaptionBatch
from hsclrl_lab.game.caption.policy import MOVES, FeaturePolicyHead, NoveltyHead
from hsclrl_lab.game.caption.statements import CLAIMS, replace_underscores
from hsclrl_lab.game.engine.drawing import HEIGHT, TILE, VIEW_RADIUS_X, VIEW_RADIUS_Y
from hsclrl_lab.game.engine.rules import DO, FIRST_CRAFT
from hsclrl_lab.game.engine.world import DIRECTIONS

# The text in s: a statement for each entry of the state's craft_history.
CRAFT_STATEMENTS = [f"did {replace_underscores(name)}" for name in constants.actions[FIRST_CRAFT:]]
VIEW_TILE_COUNT = (2 * VIEW_RADIUS_X + 1) * (2 * VIEW_RADIUS_Y + 1)  # in 7 rows of 9
INVENTORY_TILE_COUNT = 18  # the 2 rows below the view
PLAYER_TILE = VIEW_TILE_COUNT // 2
TILE_SIZE = TILE * TILE * 3
CUE_GAIN = 0.25


def build_pixel_parts(channels: int, width: int, policy_options: dict[str, Any]) -> dict[str, Any]:
    extractor = TileFeatureExtractor(channels)
    output_layer = layer_init(nn.Linear(extractor.output_size, width))
    texts = list_texts(CRAFT_STATEMENTS, CLAIMS, len(constants.actions))
    return {
        "statements": CRAFT_STATEMENTS,
        "feature_extractor": extractor,
        "visual_encoder": nn.Sequential(output_layer, nn.LayerNorm(width)),
        "language_model": TextEncoder(texts, width),
        "caption_encoder": CaptionEncoder(len(CRAFT_STATEMENTS), width, False),
        "policy_head": PixelPolicyHead(extractor.side_width, width, **policy_options),
    }


class CraftHistory(CaptionBatch):
    """A state also has "craft_history": the "place" and "make" actions that changed a supply."""

    def __init__(self, seeds: Sequence[int], *args: Any) -> None:
        self.craft_history = np.zeros((len(seeds), len(CRAFT_STATEMENTS)), bool)
        super().__init__(seeds, *args)

    def get_state(self, device: torch.device) -> State:
        history = torch.from_numpy(self.craft_history).to(device)
        return super().get_state(device) | {"craft_history": history}

    def clear_memory(self, env_index: int) -> None:
        super().clear_memory(env_index)
        self.craft_history[env_index] = False

    def select_envs(self, mask: np.ndarray) -> None:
        super().select_envs(mask)
        self.craft_history = self.craft_history[mask]

    def step_worlds(self, actions: np.ndarray, envs: slice) -> np.ndarray:
        previous_frames = self.frames[envs].copy()
        rewards = super().step_worlds(actions, envs)
        self.record_crafts(actions, previous_frames, envs)
        return rewards

    def copy_stock_game(self, env: Any, image: np.ndarray) -> None:
        previous_frames = self.frames.copy()
        super().copy_stock_game(env, image)
        action = constants.actions.index(env._player.action)
        self.record_crafts(np.array([action]), previous_frames, slice(1))

    def record_crafts(self, actions: np.ndarray, previous_frames: np.ndarray, envs: slice) -> None:
        supplies = np.s_[:, HEIGHT : HEIGHT + TILE, 4 * TILE :]
        has_changed = (self.frames[envs][supplies] != previous_frames[supplies]).any((1, 2, 3))
        is_taken = actions[:, None] == np.arange(FIRST_CRAFT, len(constants.actions))
        self.craft_history[envs] |= is_taken & has_changed[:, None]


class TileFeatureExtractor(nn.Module):
    """V's first layers: embed each tile, then pool the tiles on each side of the player.

    The sides share their weights, so what is learned of a tree on the left holds for one above.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        item_width = (channels + 1) // 2
        self.side_width = 2 * channels
        self.output_size = INVENTORY_TILE_COUNT * item_width + 6 * self.side_width + 2 * channels
        self.pooling_weights = nn.Buffer(build_pooling_weights()[:20].view(4, 5, -1))
        self.tile_layers = build_mlp(TILE_SIZE, channels, channels, negative_slope=0)
        self.item_layers = build_mlp(TILE_SIZE, item_width, negative_slope=0)
        self.side_layers = build_mlp(
            self.pooling_weights.shape[1] * channels, self.side_width, negative_slope=0
        )
        self.facing_layer = layer_init(nn.Linear(channels, len(DIRECTIONS)))

    def forward(self, state: State) -> State:
        """Return a state in which the game's caption is replaced by the agent's own history."""
        view, inventory = split_tiles(state["image"])
        tiles = self.tile_layers(view)  # [B, 63, channels]
        pooled = self.pooling_weights.flatten(0, 1) @ tiles
        sides = self.side_layers(pooled.view(len(tiles), len(DIRECTIONS), -1))  # [B, 4, side_width]
        facing = self.facing_layer(tiles[:, PLAYER_TILE]).softmax(-1)  # attention over the sides
        front = (facing[..., None] * sides).sum(1)
        features = [self.item_layers(inventory).flatten(1), sides.flatten(1), front, sides.amax(1)]
        features += [tiles[:, PLAYER_TILE], tiles.mean(1)]
        return {
            "image": torch.cat(features, 1),
            "caption": state["craft_history"],
            "sides": sides,
            "facing": facing,
            "front": front,
        }


def split_tiles(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scaled pixels of each tile: the view [B, 63, 147], the inventory [B, 18, 147]."""
    rows = images[:, : 9 * TILE, : 9 * TILE].flatten(2)
    tiles = rows.unflatten(2, (9, -1)).unflatten(1, (9, TILE)).transpose(2, 3)  # [B, 9, 9, 7, 21]
    view, inventory = (
        x.to(torch.float32, memory_format=torch.contiguous_format).view(len(x), -1, TILE_SIZE)
        for x in tiles.split(2 * VIEW_RADIUS_Y + 1, 1)
    )
    mean_color = view.mean(1).view(len(view), -1, 3).mean(1)  # mostly the time of day
    view -= mean_color.repeat(1, TILE * TILE)[:, None]
    return view.mul_(1 / 48), inventory.mul_(1 / 128)  # to about unit variance


class PixelPolicyHead(FeaturePolicyHead):
    """pi on a state from TileFeatureExtractor."""

    def __init__(self, side_width: int, width: int, **options: Any) -> None:
        super().__init__(width, **options)
        self.action_feature_head = build_zero_init_head(width, side_width)
        self.straight_head = build_zero_init_head(width, 1)
        self.target_head = build_zero_init_head(width, side_width)
        self.novelty_head = NoveltyHead(width, self.soft_mask)

    def add_move_logits(self, logits: Tensor, s: Tensor, state: State) -> None:
        logits[:, MOVES] += CUE_GAIN * (state["sides"] * self.action_feature_head(s)[:, None]).sum(
            -1
        )
        logits[:, MOVES] += state["facing"] * self.straight_head(s)

    def add_claim_logits(self, logits: Tensor, s: Tensor, state: State, losses: Tensor) -> None:
        logits[:, DO] += CUE_GAIN * (state["front"] * self.target_head(s)).sum(-1)
        is_new = 1 - state["caption"].float()
        logits[:, FIRST_CRAFT:] += self.novelty_head(s, is_new, losses[:, FIRST_CRAFT:])
