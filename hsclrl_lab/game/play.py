"""Load a trained agent, and run it on a stock crafter.Env."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from crafter import constants
from torch import nn

from hsclrl import categorical
from hsclrl_lab.game.actor import Actor, AnyAgent
from hsclrl_lab.game.engine.captions import CLAIMS, STATEMENTS
from hsclrl_lab.game.factory import Factory
from hsclrl_lab.game.games import GameBatch
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.migrations.crafter import get_factory
from hsclrl_lab.runs import checkpoints, directory

CALIBRATION_STEPS = 400
CALIBRATION_ENVS = 32


class Move(NamedTuple):
    action: int  # for env.step
    caption: list[str]  # the statements that hold
    beliefs: dict[str, float]  # the probability of each claim, such as "can place table"


def load(run: str | Path, device: str | torch.device = "cpu", calibrated: bool = True) -> "Player":
    """Load the agent in the directory `run`. Calibrating its beliefs takes a few seconds."""
    factory = get_factory(directory.read_settings(Path(run), Settings), torch.device(device))
    with torch.random.fork_rng():  # leave the caller's generator as it was
        agent = factory.build_agent()
        checkpoints.load_weights(agent, checkpoints.read_checkpoint(Path(run))["agent"])
        player = Player(agent, factory)
        if calibrated:
            player.calibrate_beliefs()
    return player


class Player:
    def __init__(self, agent: AnyAgent, factory: Factory) -> None:
        self.actor = Actor(agent)
        self.factory = factory
        # The caption remembers tiles. crafter.Env creates a player object for each episode.
        self.games: WeakKeyDictionary[object, GameBatch] = WeakKeyDictionary()
        self.slope = torch.ones(())  # of Platt scaling; the identity until calibrated
        self.offsets = torch.zeros(())

    def override_settings(self, **changes: Any) -> Factory:
        return replace(self.factory, settings=replace(self.factory.settings, **changes))

    def calibrate_beliefs(self) -> None:
        """Platt scaling, on training worlds. Line 7's class weights inflate rare claims' odds."""
        settings = self.factory.settings
        torch.manual_seed(settings.seed)
        num_envs = min(settings.num_envs, CALIBRATION_ENVS)
        factory = self.override_settings(num_envs=num_envs, stock_game=False)
        env = factory.build_env(on_episode=lambda episode: None)
        log_odds = torch.empty(CALIBRATION_STEPS, num_envs, len(CLAIMS))
        labels = torch.empty_like(log_odds)
        for step in range(CALIBRATION_STEPS):
            state = env.reset()
            logits, log_odds[step] = self.actor.predict(state)
            labels[step] = state["truth"]
            env.step(categorical(logits).sample())

        slope = nn.Parameter(torch.ones(()))
        offsets = nn.Parameter(torch.zeros(len(CLAIMS)))
        optimizer = torch.optim.LBFGS([slope, offsets], max_iter=100, line_search_fn="strong_wolfe")

        def compute_loss() -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.BCEWithLogitsLoss(reduction="sum")(slope * log_odds + offsets, labels)
            loss = loss + offsets.square().sum() / 20  # a prior, as a claim may never be true
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        self.slope = slope.detach()
        self.offsets = offsets.detach()

    def move(self, env: Any, image: np.ndarray) -> Move:
        """Select an action in `env`, whose latest frame is `image`. Call it on every step.

        `env` is a crafter.Env, or a wrapper of one. `image` is uint8, or floats from 0 to 1.
        """
        env = getattr(env, "unwrapped", env)
        if getattr(env, "_player", None) is None:
            raise ValueError(f"env must be a crafter.Env that has been reset, got {env!r}")
        image = np.asarray(image)
        if image.shape != (64, 64, 3) or (*env._area, *env._view) != (64, 64, 9, 9):
            raise ValueError("the agent needs crafter.Env's default area, view and size")
        if image.dtype != np.uint8:
            if not 0 <= image.min() <= image.max() <= 1:
                raise ValueError(f"an image of dtype {image.dtype} must be from 0 to 1")
            image = (255 * image).round()
        if env._player not in self.games:
            game = self.override_settings(stock_game=False).build_games([0], evaluation=False)
            game.clear_memory(0)
            self.games[env._player] = game
        game = self.games[env._player]
        supply_pixels = game.copy_supply_pixels()
        game.copy_stock_game(0, env, image)
        previous_action = constants.actions.index(env._player.action)
        game.update_craft_history(np.array([previous_action]), supply_pixels)
        return self.select_move(game)

    def select_move(self, game: GameBatch) -> Move:
        """Select an action in a batch of one game."""
        logits, log_odds = self.actor.predict(game.get_state(self.actor.device))
        beliefs = (self.slope * log_odds[0].cpu() + self.offsets).sigmoid()
        return Move(
            int(categorical(logits).sample()),
            [STATEMENTS[i] for i in np.flatnonzero(game.captions[0])],
            dict(zip((claim for claim, _ in CLAIMS), beliefs.tolist(), strict=True)),
        )
