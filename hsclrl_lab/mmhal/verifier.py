"""Verify: F between SigLIP's towers, and line 7, which trains it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hsclrl
from hsclrl import hscl_loss
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example, group_by_image
from hsclrl_lab.mmhal.objects import add_article, find_objects

NULL_TEXT = "a photo."  # T_h of a present object, and T of an absent one
BATCH_SIZE = 64  # photos, and triples
ABSENT_WEIGHT = 4.0  # of the absent objects' mean loss; they outnumber the present ones 20 to 1


class Verifier(nn.Module):
    """F is the identity plus a linear residual that starts at 0, so it starts as SigLIP itself."""

    def __init__(self, objects: Sequence[str], texts: Tensor, tau: float) -> None:
        """`texts` is L of NULL_TEXT and then of each object's prompt, [1 + objects, W]."""
        super().__init__()
        self.objects = list(objects)
        # These two get no gradient. They are parameters so that checkpoints hold them.
        self.texts = nn.Parameter(texts)
        self.photo_counts = nn.Parameter(torch.ones(2, len(objects)))  # with each object; without
        self.tau = tau
        self.projection_head = hsclrl.ProjectionHead(texts.shape[1], texts.shape[1])
        nn.init.zeros_(self.projection_head.weight)
        nn.init.zeros_(self.projection_head.bias)

    def forward(self, v: Tensor) -> Tensor:
        """Line 5, v' = F(v): [B, W] -> [B, W]."""
        return v + self.projection_head(v)

    def compute_losses(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Line 7 with each object as T and NULL_TEXT as T_h, and swapped: [B, objects] each."""
        v_proj = self(v)[:, None]
        null_text, t = self.texts.detach().split([1, len(self.objects)])
        return hscl_loss(v_proj, t, null_text, self.tau), hscl_loss(v_proj, null_text, t, self.tau)

    def compute_likelihoods(self, v: Tensor) -> Tensor:
        """Return each object's probability without its prior in training: [B, objects].

        F learns that most photos have a person. A question's premise need not follow that prior.
        """
        present_losses, absent_losses = self.compute_losses(v)
        prior_log_odds = (self.photo_counts[0] / self.photo_counts[1]).log()
        return (absent_losses - present_losses - prior_log_odds).sigmoid()

    def compute_triple_losses(self, v: Tensor, texts: Tensor) -> Tensor:
        """Line 7 as printed, on v [B, W] and on t and t_h [B, 2, W]: [B]."""
        return hscl_loss(self(v), texts[:, 0], texts[:, 1], self.tau)

    def compute_rival_losses(self, v: Tensor, t: Tensor) -> Tensor:
        """Line 7 for one image [W], with each of t [K, W] as T and its best rival as T_h: [K]."""
        losses = hscl_loss(self(v), t[:, None], t, self.tau)  # [T, T_h]
        return losses.fill_diagonal_(0).amax(1)


def build_verifier(encoders: Encoders, objects: Sequence[str], tau: float) -> Verifier:
    prompts = [f"a photo of {add_article(name)}." for name in objects]
    return Verifier(objects, encoders.encode_texts([NULL_TEXT, *prompts]), tau)


class VerifierData(NamedTuple):
    v: Tensor  # [photos, W]
    present: Tensor  # by the labels, [photos, objects]
    absent: Tensor  # [photos, objects]
    triple_photos: Tensor  # for each of a user's triples, its index in v
    triple_texts: Tensor  # its t and t_h, [triples, 2, W]


def build_verifier_data(
    examples: Sequence[Example], encoders: Encoders, objects: Sequence[str]
) -> VerifierData:
    """A user's triple also labels the objects that its T and T_h name."""
    groups = group_by_image(examples)
    v = encoders.encode_images([group[0] for group in groups])
    present = []
    absent = []
    triples = []
    for index, group in enumerate(groups):
        own = [x for x in group if x.kind == "own" and x.hallucination]
        triples += [(index, x.answer, x.hallucination) for x in own]
        confirmed = group[0].present.union(*(find_objects(x.answer) for x in own))
        excluded = group[0].absent.union(
            *(find_objects(x.hallucination) - find_objects(x.question) for x in own)
        )
        present.append([name in confirmed for name in objects])
        absent.append([name in excluded and name not in confirmed for name in objects])
    texts = [text for _, *pair in triples for text in pair]
    t = encoders.encode_texts(texts) if texts else v[:0]
    indices = torch.tensor([index for index, *_ in triples], dtype=torch.long)
    return VerifierData(
        v, torch.tensor(present), torch.tensor(absent), indices, t.view(-1, 2, v.shape[1])
    )


def train_verifier(
    verifier: Verifier, data: VerifierData, steps: int, matrix_lr: float, bias_lr: float
) -> None:
    """Minimize line 7. Present objects, absent ones and triples each contribute their mean."""
    verifier.photo_counts.data += torch.stack([data.present.sum(0), (~data.present).sum(0)])
    head = verifier.projection_head
    optimizer = torch.optim.Adam([head.weight], matrix_lr)
    optimizer.add_param_group({"params": [head.bias], "lr": bias_lr})
    for _ in range(steps):
        batch = torch.randint(len(data.v), (BATCH_SIZE,))
        present_losses, absent_losses = verifier.compute_losses(data.v[batch])
        loss = compute_masked_mean(present_losses, data.present[batch])
        loss += ABSENT_WEIGHT * compute_masked_mean(absent_losses, data.absent[batch])
        if len(data.triple_photos):
            batch = torch.randint(len(data.triple_photos), (BATCH_SIZE,))
            v = data.v[data.triple_photos[batch]]
            loss += verifier.compute_triple_losses(v, data.triple_texts[batch]).mean()
        hsclrl.descend(loss, optimizer)


def compute_masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / mask.sum().clamp(min=1)
