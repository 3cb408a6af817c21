"""The default agent: an hsclrl.Agent, given a V, an L and a head for pi that suit Crafter."""

from itertools import pairwise

import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import State, layer_init
from hsclrl_lab.actor_critic import ActorCriticHead, StandardizedModel, build_zero_layer
from hsclrl_lab.game.experience import (
    ACTIONS,
    CLAIMS,
    DIRECTIONS,
    DO,
    FIRST_CLAIM,
    MOVES,
    STATEMENTS,
    TILE,
    VIEW_ROWS,
)
from hsclrl_lab.game.settings import Settings

REGION_COUNT = 5  # on each side of the player
SIDE_WIDTH = 64
MAX_MASK_LOSS = 4.0  # so that a rejected claim is still tried now and then
POLICY_GAIN = 0.3  # at the learning rate that suits the other layers, pi would change too fast
NOVELTY_BIAS = 3.0  # the initial logit of a claim that has not yet succeeded in the episode


def build_agent(settings: Settings) -> hsclrl.Agent:
    """A part that is None is hsclrl.py's own, so --preset paper replaces none."""
    width = settings.width
    visual_encoder = TileEncoder(settings.channels, width) if settings.tile_encoder else None
    s_width = (visual_encoder.width if visual_encoder else width) + width
    policy_head: nn.Module | None = None
    if settings.action_features:
        policy_head = ActionFeatureHead(width, settings.soft_mask)
    elif settings.actor_critic:
        policy_head = ActorCriticHead(s_width, width, len(ACTIONS), settings.soft_mask)
    return hsclrl.Agent(
        STATEMENTS,
        CLAIMS,
        actions=len(ACTIONS),
        size=64,
        patch=TILE,
        channels=settings.channels,
        width=width,
        tau=settings.tau,
        visual_encoder=visual_encoder,
        language_model_type=StandardizedModel if settings.standardize else hsclrl.LanguageModel,
        policy_head=policy_head,
    )


def build_mlp(*sizes: int, negative_slope: float = 0.1) -> nn.Sequential:
    """With a plain ReLU, a quarter of the units that read the inventory die."""
    layers = nn.Sequential()
    for input_size, output_size in pairwise(sizes):
        layers.append(layer_init(nn.Linear(input_size, output_size)))
        layers.append(nn.LeakyReLU(negative_slope))
    return layers


def build_pooling_weights() -> Tensor:
    """Weightings of the view's tiles: five regions on each side, then three centered: [23, 63]."""
    y, x = torch.cartesian_prod(torch.arange(-3, 4), torch.arange(-4, 5)).T
    regions = []
    for dx, dy in DIRECTIONS:
        forward = x * dx + y * dy
        lateral = (x * dy + y * dx).abs()
        regions += [
            (forward == 1) & (lateral == 0),  # the adjacent tile
            (forward == 2) & (lateral == 0),  # the next one
            (forward == 1) & (lateral == 1),  # the two diagonal ones
            (forward > 0) * 0.5 ** (forward + lateral),  # the near tiles
            (forward > 0) * 0.85 ** (forward + lateral),  # all of them
        ]
    distance = x.abs().maximum(y.abs())
    centered = [distance == 0, (distance <= 1) / 3, torch.full([len(x)], 1 / len(x))]
    return torch.cat([nn.functional.normalize(torch.stack(regions)), torch.stack(centered)])


def split_tiles(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels of each tile: the view's [63, B, 63], and the inventory's [B, 18, 147].

    Three of the seven pixel rows identify a tile of the view, in half the time.
    """
    rows = images[:, : 9 * TILE, : 9 * TILE].flatten(2).unflatten(1, (9, TILE))
    tiles = rows.unflatten(3, (9, -1)).transpose(2, 3)  # [B, 9, 9, 7, 21]
    view = tiles[:, :VIEW_ROWS, :, 1::2].movedim(0, 2)
    view = view.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1).flatten(2)
    inventory = tiles[:, VIEW_ROWS:].to(torch.float32, memory_format=torch.contiguous_format)
    mean_color = view.mean(0).unflatten(1, (-1, 3)).mean(1)  # mostly the time of day, [B, 3]
    view -= mean_color.repeat(1, 3 * TILE)
    return view.mul_(1 / 48), inventory.mul_(1 / 128).view(len(images), 18, -1)


class TileEncoder(nn.Module):
    """V: embed each tile, and pool the embeddings on each side of the player.

    The sides share their weights, so what is learned of a tree on the left holds for one above.
    v joins a summary [B, W], the four sides [B, 4 * SIDE_WIDTH], and which is in front [B, 4].
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.width = width + 4 * SIDE_WIDTH + 4
        self.pooling_weights = nn.Buffer(build_pooling_weights())
        self.tile_layers = build_mlp(3 * TILE * 3, channels, 2 * channels)
        self.item_layers = build_mlp(TILE * TILE * 3, channels)
        self.side_layers = build_mlp(REGION_COUNT * 2 * channels, SIDE_WIDTH)
        self.side_layers.append(nn.LayerNorm(SIDE_WIDTH, elementwise_affine=False))
        self.facing_layer = layer_init(nn.Linear(2 * channels, 4))
        feature_count = 18 * channels + 2 * SIDE_WIDTH + 3 * 2 * channels
        self.dense = nn.Sequential(layer_init(nn.Linear(feature_count, width)), nn.LayerNorm(width))
        self.block = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        view, inventory = split_tiles(images)
        tiles = self.tile_layers(view)  # [63, B, 2 * channels]
        pooled = torch.tensordot(self.pooling_weights, tiles, 1).transpose(0, 1)  # [B, 23, ...]
        regions, centered = pooled.split(4 * REGION_COUNT, 1)
        sides = self.side_layers(regions.reshape(len(images), 4, -1))  # [B, 4, SIDE_WIDTH]
        facing = self.facing_layer(centered[:, 0]).softmax(-1)  # from the player's own tile
        front = (facing[..., None] * sides).sum(1)
        items = self.item_layers(inventory).flatten(1)
        summary = self.dense(torch.cat([items, front, sides.amax(1), centered.flatten(1)], 1))
        summary = self.norm(summary + self.block(summary))
        return torch.cat([summary, sides.flatten(1), facing], 1)


class ActionFeatureHead(nn.Module):
    """pi and the critic, on a TileEncoder's v. Similar actions share the weights of their features.

    A move's features are those of its side, and `do` has those of the side in front. A claim's is
    whether it is new in this episode, so a new tool is made as soon as it is believed possible.
    """

    def __init__(self, width: int, soft_mask: bool) -> None:
        super().__init__()
        self.input_sizes = [width, 4 * SIDE_WIDTH, 4, width]
        self.output_sizes = [len(ACTIONS), SIDE_WIDTH, SIDE_WIDTH, 1, 1, 1]
        self.hidden_layers = nn.Sequential(
            layer_init(nn.Linear(2 * width, width)), nn.LayerNorm(width), nn.ReLU()
        )
        self.actor = build_zero_layer(width, sum(self.output_sizes))
        self.critic = build_zero_layer(width, 1)
        self.soft_mask = soft_mask

    def forward(self, s: Tensor, state: State, action_losses: Tensor) -> tuple[Tensor, Tensor]:
        summary, sides, facing, caption = s.split(self.input_sizes, 1)
        sides = sides.unflatten(1, (4, SIDE_WIDTH)) / 4
        hidden = self.hidden_layers(torch.cat([summary, caption], 1))
        outputs = self.actor(POLICY_GAIN * hidden).split(self.output_sizes, 1)
        logits, move_query, do_query, straight_logit, repeat_logit, new_logit = outputs
        logits = logits.clone()
        logits[:, MOVES] += (sides * move_query[:, None]).sum(-1) + facing * straight_logit
        logits[:, DO] += ((sides * do_query[:, None]).sum(-1) * facing).sum(-1)

        # The soft mask multiplies pi by exp(-L_HSCL), the belief in each claim.
        losses = self.soft_mask * action_losses[:, FIRST_CLAIM:].clamp(max=MAX_MASK_LOSS)
        has_succeeded = state["caption"][:, : len(CLAIMS)]
        novelty = torch.where(has_succeeded, repeat_logit, new_logit + NOVELTY_BIAS)
        logits[:, FIRST_CLAIM:] += (-losses).exp() * novelty - losses
        return logits, self.critic(hidden)[:, 0]
