"""The caption agent: V, L, F, pi and a critic, on a frame and a caption from game state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import State, hscl_loss
from hsclrl_lab.actor_critic import build_zero_layer

ORACLE_LOSS = 20.0  # stands in for L_HSCL of a claim that the labels say is false


def build_zero_init_head(width: int, output_size: int) -> nn.Sequential:
    """[B, W] -> [B, output_size], initially 0: a uniform policy, or no baseline."""
    return nn.Sequential(nn.ReLU(), build_zero_layer(width, output_size))


class CaptionOutput(NamedTuple):
    logits: Tensor  # of pi(. | s), [B, A]
    values: Tensor  # the critic's, [B]
    v_proj: Tensor  # v', [B, 1, W]
    action_losses: Tensor  # L_HSCL of each action's claim, detached, [B, A]


class CaptionAgent(nn.Module):
    """States and claims are as for hsclrl.Agent.

    visual_encoder     images -> [B, W]
    language_model     tokens -> [texts, W], with a `tokenize` method
    caption_encoder    caption [B, S] and statement embeddings [S, W] -> [B, W]
    policy_head        s, state and action losses -> logits, with an `action_count` attribute
    feature_extractor  optional: state -> the state that the parts above read
    """

    def __init__(
        self,
        statements: Sequence[str],
        claims: Sequence[tuple[str, str]],
        visual_encoder: nn.Module,
        language_model: Any,
        caption_encoder: nn.Module,
        policy_head: Any,
        width: int,
        tau: float = 0.1,
        *,
        feature_extractor: nn.Module | None = None,
        center_texts: bool = True,
        project_state: bool = True,
        oracle_losses: bool = False,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        texts = hsclrl.list_texts(statements, claims, policy_head.action_count)
        self.feature_extractor = feature_extractor or nn.Identity()
        self.visual_encoder = visual_encoder
        self.language_model = language_model
        self.caption_encoder = caption_encoder
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.norm = nn.LayerNorm(width)
        self.projection_head = hsclrl.ProjectionHead(width, width)
        self.policy_head = policy_head
        self.value_head = build_zero_init_head(width, 1)
        self.tokens = nn.Buffer(language_model.tokenize(texts))
        self.split_sizes = [len(statements), len(claims), len(claims)]
        self.tau = tau
        self.center_texts = center_texts
        self.project_state = project_state
        self.oracle_losses = oracle_losses  # an ablation: act on the labels, not on L_HSCL
        self.compute_dtype = compute_dtype
        self.cached_texts: Tensor | None = None  # the updater clears it when the weights change

    def autocast(self) -> torch.autocast:
        enabled = self.compute_dtype == torch.bfloat16
        return torch.autocast(self.tokens.device.type, torch.bfloat16, enabled)

    def encode_texts(self) -> Tensor:
        """Lines 3 and 4: L of the statements, the claims and their negations, [S + 2 K, W].

        Standardizing removes the texts' common component, which would dominate a caption's sum.
        """
        with self.autocast():
            t = self.language_model(self.tokens).float()
        if not self.center_texts:
            return t
        t = t - t.mean(0)
        variance = t.square().sum(0) / (len(t) - 1)  # as t.var(0), but faster
        return 0.2 * t / (variance + 1e-12).sqrt()

    def encode_state(self, state: State, texts: Tensor) -> tuple[State, Tensor, Tensor]:
        """Lines 2 and 8: the features, v, and s = v + the caption, through a residual block."""
        with self.autocast():
            features = self.feature_extractor(state)
            v = self.visual_encoder(features["image"])  # [B, W]
            s = v + self.caption_encoder(features["caption"], texts[: self.split_sizes[0]])
            s = self.norm(s + self.block(s))
        return features, v.float(), s.float()

    def forward(self, state: State, texts: Tensor | None = None) -> CaptionOutput:
        """Lines 2-8. `texts` is the result of `encode_texts`, if the caller has it already."""
        if texts is None:
            texts = self.encode_texts()
        _, t, t_h = texts.split(self.split_sizes)
        features, v, s = self.encode_state(state, texts)
        # F reads s and not v alone, since a claim may depend on the caption.
        v_proj = self.projection_head(s if self.project_state else v)[:, None]
        if self.oracle_losses:
            claim_losses = ORACLE_LOSS * state["truth"].logical_not()
        else:
            claim_losses = hscl_loss(v_proj.detach(), t.detach(), t_h.detach(), self.tau)
        action_losses = hsclrl.compute_action_losses(claim_losses, self.policy_head.action_count)
        logits = self.policy_head(s, features, action_losses)
        return CaptionOutput(logits, self.value_head(s)[:, 0], v_proj, action_losses)

    @torch.no_grad()
    def predict(self, state: State) -> CaptionOutput:
        """`forward` without gradients, and without encoding the texts again."""
        if self.cached_texts is None:
            self.cached_texts = self.encode_texts()
        return self(state, self.cached_texts)

    def act(self, state: State) -> tuple[Tensor, Tensor]:
        """Line 11: return the actions [B], and L_HSCL of each one's claim [B]."""
        output = self.predict(state)
        # The Gumbel-max trick, as torch.multinomial does it, without its checks.
        noise = torch.empty_like(output.logits).exponential_()
        actions = (output.logits.softmax(-1) / noise).argmax(-1)
        return actions, output.action_losses.gather(1, actions[:, None])[:, 0]
