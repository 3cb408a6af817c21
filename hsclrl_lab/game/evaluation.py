"""Play episodes to their end, without learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hsclrl_lab.game.engine.games import Episode, GameBatch
from hsclrl_lab.game.experience import Observer
from hsclrl_lab.game.factory import Factory

BATCH_SIZE = 500  # evaluation episodes that run together


def finish_episodes(agent: Any, games: GameBatch, observer: Observer) -> Iterator[Episode]:
    while len(games):
        actions = agent.act(observer.get_state(games.frames))[0].cpu().numpy()
        games.step(actions)
        observer.record_step(actions, games.frames)
        done = games.is_done()
        if done.any():
            yield from map(games.get_episode, np.flatnonzero(done).tolist())
            games.select_envs(~done)
            observer.select_envs(~done)


def evaluate_agent(agent: Any, factory: Factory) -> Iterator[Episode]:
    """Yield the evaluation episodes, whose worlds training never uses."""
    torch.manual_seed(factory.settings.seed)
    episode_indices = range(factory.settings.eval_episodes)
    for start in episode_indices[::BATCH_SIZE]:
        games = factory.build_games(episode_indices[start : start + BATCH_SIZE], evaluation=True)
        yield from finish_episodes(agent, games, factory.build_observer(games))
