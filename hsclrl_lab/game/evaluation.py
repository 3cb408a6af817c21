"""Play episodes to their end, without learning."""

from collections.abc import Iterator

import numpy as np
import torch

from hsclrl_lab.game.actor import Actor
from hsclrl_lab.game.factory import Factory
from hsclrl_lab.game.games import Episode, GameBatch

BATCH_SIZE = 500  # evaluation episodes that run together


def finish_episodes(actor: Actor, games: GameBatch) -> Iterator[Episode]:
    while len(games):
        actions, _ = actor.act(games.get_state(actor.device))
        games.step(actions.cpu().numpy())
        done = games.is_done()
        if done.any():
            yield from map(games.get_episode, np.flatnonzero(done).tolist())
            games.select_envs(~done)


def evaluate_agent(actor: Actor, factory: Factory) -> Iterator[Episode]:
    """Yield the evaluation episodes, whose worlds training never uses."""
    torch.manual_seed(factory.settings.seed)
    episode_indices = range(factory.settings.eval_episodes)
    for start in episode_indices[::BATCH_SIZE]:
        games = factory.build_games(episode_indices[start : start + BATCH_SIZE], evaluation=True)
        yield from finish_episodes(actor, games)
