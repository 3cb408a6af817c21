"""The caption agent on a stock crafter.Env, whose state it reads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsclrl import State, cosine_similarity
from hsclrl_lab.game.caption.statements import CLAIMS, STATEMENTS
from hsclrl_lab.game.play import Move, Player


class CaptionPlayer(Player):
    STATEMENTS = STATEMENTS
    CLAIMS = CLAIMS

    @torch.no_grad()
    def predict(self, state: State) -> tuple[Tensor, Tensor]:
        agent = self.agent
        logits, _, v_proj, _ = agent.predict(state)
        similarities = cosine_similarity(v_proj, agent.cached_texts[agent.split_sizes[0] :])
        claim_similarities, negation_similarities = similarities.chunk(2, 1)  # [B, K] each
        return logits, (claim_similarities - negation_similarities) / agent.tau

    def continue_episode(self, env: Any, image: np.ndarray) -> Move:
        """The caption remembers the tiles that have been in view."""
        if env._player not in self.episodes:
            game: Any = self.override_settings(stock_game=False).build_games([0], evaluation=False)
            game.clear_memory(0)
            self.episodes[env._player] = game
        game = self.episodes[env._player]
        game.copy_stock_game(env, image)
        return self.select_move(game.get_state(self.factory.device))
