"""The caption agent on a stock crafter.Env, whose state it reads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsclrl import State, hscl_loss
from hsclrl_lab.game.caption.statements import CLAIMS, STATEMENTS
from hsclrl_lab.game.play import Move, Player


class CaptionPlayer(Player):
    STATEMENTS = STATEMENTS
    CLAIMS = CLAIMS

    @torch.no_grad()
    def predict(self, state: State) -> tuple[Tensor, Tensor]:
        agent = self.agent
        logits, _, v_proj, _ = agent.predict(state)
        _, t, t_h = agent.cached_texts.split(agent.split_sizes)
        return logits, hscl_loss(v_proj, t_h, t, agent.tau) - hscl_loss(v_proj, t, t_h, agent.tau)

    def continue_episode(self, env: Any, image: np.ndarray) -> Move:
        """The caption remembers the tiles that have been in view."""
        if env._player not in self.episodes:
            game: Any = self.override_settings(stock_game=False).build_games([0], evaluation=False)
            game.clear_memory(0)
            self.episodes[env._player] = game
        game = self.episodes[env._player]
        game.copy_stock_game(env, image)
        return self.select_move(game.get_state(self.factory.device))
