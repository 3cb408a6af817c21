"""Load a trained agent, and run it on a stock crafter.Env."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from hsclrl import State, categorical
from hsclrl_lab import hardware
from hsclrl_lab.game import experience
from hsclrl_lab.game.engine.env import CrafterEnv
from hsclrl_lab.game.settings import Settings
from hsclrl_lab.runs import checkpoints, directory

if TYPE_CHECKING:
    from hsclrl_lab.game.factory import Factory

CALIBRATION_STEPS = 400
CALIBRATION_ENVS = 32


class Move(NamedTuple):
    action: int  # for env.step
    caption: list[str]  # the statements that hold
    beliefs: dict[str, float]  # the probability of each claim, such as "can place table"


def load(run: str | Path, device: str | torch.device = "cpu", calibrated: bool = True) -> "Player":
    """Load the agent in the directory `run`. Calibrating its beliefs takes a few seconds."""
    device = hardware.prepare_device(device)
    factory = directory.read_settings(Path(run), Settings).build_factory(device)
    with torch.random.fork_rng():  # leave the caller's generator as it was
        agent = factory.build_agent()
        checkpoints.load_weights(agent, checkpoints.read_checkpoint(Path(run))["agent"])
        player = factory.build_player(agent)
        if calibrated:
            player.calibrate_beliefs()
    return player


class Player:
    STATEMENTS = experience.STATEMENTS
    CLAIMS = experience.CLAIMS

    def __init__(self, agent: Any, factory: "Factory") -> None:
        self.agent = agent
        self.factory = factory
        # The memory of each episode, by the player object that crafter.Env.reset creates.
        self.episodes: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self.slope = torch.ones(())  # of Platt scaling; the identity until calibrated
        self.offsets = torch.zeros(())

    def override_settings(self, **changes: Any) -> "Factory":
        return replace(self.factory, settings=replace(self.factory.settings, **changes))

    @torch.no_grad()
    def predict(self, state: State) -> tuple[Tensor, Tensor]:
        """Return pi's logits [B, A], and each claim's margin [B, K]: with line 7, its log-odds."""
        output = self.agent(state)
        return output.logits, output.negation_losses - output.claim_losses

    def calibrate_beliefs(self) -> None:
        """Platt scaling on the rules' labels, in training worlds. It changes no action."""
        seed = self.factory.settings.seed
        torch.manual_seed(seed)
        num_envs = min(self.factory.settings.num_envs, CALIBRATION_ENVS)
        factory = self.override_settings(stock_game=False)
        games = factory.build_games(range(num_envs), evaluation=False)
        env = factory.build_env(CrafterEnv(games, seed, on_episode=lambda episode: None))
        log_odds = torch.empty(CALIBRATION_STEPS, num_envs, len(self.CLAIMS))
        labels = torch.empty_like(log_odds)
        for step in range(CALIBRATION_STEPS):
            logits, log_odds[step] = self.predict(env.reset())
            labels[step] = torch.from_numpy(games.compute_truth())
            env.step(categorical(logits).sample())

        slope = nn.Parameter(torch.ones(()))
        offsets = nn.Parameter(torch.zeros(len(self.CLAIMS)))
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
            image = (255 * image).round().astype(np.uint8)
        return self.continue_episode(env, image)

    def continue_episode(self, env: Any, image: np.ndarray) -> Move:
        """`env` only tells episodes apart. `image` is taken to follow this player's last move."""
        frames = image[None].copy()
        if env._player in self.episodes:
            observer, last_action = self.episodes[env._player]
            observer.record_step(np.array([last_action]), frames)
        else:
            observer = experience.Observer(frames, self.factory.device)
        move = self.select_move(observer.get_state(frames))
        self.episodes[env._player] = observer, move.action
        return move

    def select_move(self, state: State) -> Move:
        """Select an action in a batch of one state."""
        logits, log_odds = self.predict(state)
        beliefs = (self.slope * log_odds[0].cpu() + self.offsets).sigmoid()
        return Move(
            int(categorical(logits).sample()),
            list(compress(self.STATEMENTS, state["caption"][0].tolist())),
            dict(zip((claim for claim, _ in self.CLAIMS), beliefs.tolist(), strict=True)),
        )
