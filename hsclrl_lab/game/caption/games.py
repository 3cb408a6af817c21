"""A batch of games with a caption and line 7's labels, both written from game state."""

from collections.abc import Sequence

import crafter
import numpy as np
import torch

from hsclrl import State
from hsclrl_lab.game.caption.statements import CLAIMS, FIRST_CLAIM, STATEMENTS, write_caption
from hsclrl_lab.game.engine.games import GameBatch, StockGameBatch
from hsclrl_lab.game.engine.jit import jit
from hsclrl_lab.game.engine.kernels import write_truth
from hsclrl_lab.game.engine.threads import ThreadPool
from hsclrl_lab.game.engine.world import copy_stock_state


@jit
def describe_worlds(worlds: np.ndarray, captions: np.ndarray, truth: np.ndarray) -> None:
    """Write which STATEMENTS hold [B, S], and which claims the game would execute [B, K]."""
    for i in range(len(worlds)):
        write_caption(worlds[i], captions[i])
    write_truth(worlds, FIRST_CLAIM, truth)


class CaptionBatch(GameBatch):
    """`captions` [B, caption_size] has the first of STATEMENTS, and `truth` [B, K] the labels."""

    FIRST_CLAIM = FIRST_CLAIM

    def __init__(
        self,
        seeds: Sequence[int],
        pool: ThreadPool | None = None,
        caption_size: int = len(STATEMENTS),
    ) -> None:
        self.caption_size = caption_size
        self.full_captions = np.zeros((len(seeds), len(STATEMENTS)), bool)
        self.truth = np.zeros((len(seeds), len(CLAIMS)), bool)
        super().__init__(seeds, pool)

    @property
    def captions(self) -> np.ndarray:
        return self.full_captions[:, : self.caption_size]

    def get_state(self, device: torch.device) -> State:
        """On a CPU the tensors are views, which the next step overwrites."""
        arrays = {"image": self.frames, "caption": self.captions, "truth": self.truth}
        return {k: torch.from_numpy(x).to(device, non_blocking=True) for k, x in arrays.items()}

    def describe_worlds(self, envs: slice) -> None:
        arrays = self.worlds[envs], self.full_captions[envs], self.truth[envs]
        self.pool.map_chunks(describe_worlds, *arrays)

    def clear_memory(self, env_index: int) -> None:
        """Forget the tiles and objects that the caption remembers."""
        self.worlds["seen_material"][env_index] = 0
        self.worlds["seen_sprite"][env_index] = 0

    def reset_world(self, env_index: int, seed: int) -> None:
        super().reset_world(env_index, seed)
        self.clear_memory(env_index)
        self.describe_worlds(slice(env_index, env_index + 1))

    def step_worlds(self, actions: np.ndarray, envs: slice) -> np.ndarray:
        rewards = super().step_worlds(actions, envs)
        self.describe_worlds(envs)
        return rewards

    def copy_stock_game(self, env: crafter.Env, image: np.ndarray) -> None:
        """In a batch of one, observe a stock game whose latest frame is `image`."""
        copy_stock_state(env, self.worlds[0])
        self.frames[0] = image
        self.describe_worlds(slice(1))

    def select_envs(self, mask: np.ndarray) -> None:
        super().select_envs(mask)
        self.full_captions = self.full_captions[mask]
        self.truth = self.truth[mask]


class StockCaptionBatch(CaptionBatch, StockGameBatch):
    """The same, on the unmodified crafter.Env."""
