"""The verifier: F between SigLIP's towers, and line 7, which trains it."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

import hsclrl
from hsclrl_lab.mmhal.encoders import Encoders
from hsclrl_lab.mmhal.examples import Example, group_by_image
from hsclrl_lab.mmhal.objects import OBJECTS, add_article, find_objects
from hsclrl_lab.mmhal.settings import Settings
from hsclrl_lab.runs.checkpoints import Checkpoint, load_weights

NULL_TEXT = "a photo."  # T_h of a present object, and T of an absent one
BATCH_SIZE = 64  # photos, and triples
ABSENT_WEIGHT = 4.0  # of the absent objects' mean loss; they outnumber the present ones 20 to 1


class ObjectLosses(NamedTuple):
    present: float  # L_HSCL with the object as T and NULL_TEXT as T_h
    absent: float  # with the two swapped

    def get_margin(self) -> float:
        """It is positive if the verifier rejects the object, whatever the form of the loss."""
        return self.present - self.absent


class Verifier(nn.Module):
    """F is the identity plus a linear residual that starts at 0, so it starts as SigLIP itself."""

    def __init__(self, objects: Sequence[str], texts: Tensor, tau: float) -> None:
        """`texts` is L of NULL_TEXT and then of each object's prompt, [1 + objects, W]."""
        super().__init__()
        self.objects = list(objects)
        self.texts = nn.Parameter(texts)  # it gets no gradient, but a checkpoint must hold it
        self.tau = tau
        self.projection_head = hsclrl.ProjectionHead(texts.shape[1], texts.shape[1])
        nn.init.zeros_(self.projection_head.weight)
        nn.init.zeros_(self.projection_head.bias)

    def forward(self, v: Tensor) -> Tensor:
        """Line 5, v' = F(v): [B, W] -> [B, W]."""
        v = v.to(self.texts.device)
        return v + self.projection_head(v)

    def compute_losses(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Line 7 with each object as T and NULL_TEXT as T_h, and swapped: [B, objects] each."""
        v_proj = self(v)[:, None]
        null_text, t = self.texts.detach().split([1, len(self.objects)])
        present_losses = hsclrl.hscl_loss(v_proj, t, null_text, self.tau)
        return present_losses, hsclrl.hscl_loss(v_proj, null_text, t, self.tau)

    @torch.no_grad()
    def list_losses(self, v: Tensor) -> list[dict[str, ObjectLosses]]:
        """The same, for each image, by object."""
        rows = torch.stack(self.compute_losses(v), -1).tolist()
        return [dict(zip(self.objects, map(ObjectLosses._make, row), strict=True)) for row in rows]

    def compute_triple_losses(self, v: Tensor, texts: Tensor) -> Tensor:
        """Line 7 as printed, on v [B, W] and on t and t_h [B, 2, W]: [B]."""
        t, t_h = texts.to(self.texts.device).unbind(1)
        return hsclrl.hscl_loss(self(v), t, t_h, self.tau)


def build_verifier(encoders: Encoders, objects: Sequence[str], tau: float) -> Verifier:
    prompts = [f"a photo of {add_article(name)}." for name in objects]
    return Verifier(objects, encoders.encode_texts([NULL_TEXT, *prompts]), tau)


def probe_loss() -> list[float]:
    """Return hscl_loss on fixed inputs. A checkpoint stores it, to detect a change of the loss."""
    t = torch.tensor([[1.0, 0.0], [0.8, 0.6], [0.6, 0.8], [-2.0, 1.0]])
    return hsclrl.hscl_loss(t[:1].expand(4, 2), t, t.roll(1, 0), 0.5).tolist()


def load_verifier(checkpoint: Checkpoint, tau: float) -> Verifier:
    weights = checkpoint["agent"]
    with torch.random.fork_rng([]):
        verifier = Verifier(checkpoint["task"]["objects"], weights["verifier.texts"], tau)
    load_weights(verifier, {name: weights[f"verifier.{name}"] for name in verifier.state_dict()})
    stored, current = map(torch.tensor, (checkpoint["task"]["loss_probe"], probe_loss()))
    if not torch.allclose(stored, current, atol=1e-4):
        message = "the stored verifier was trained with another hscl_loss; train a new run"
        warnings.warn(message, stacklevel=2)
    return verifier


class VerifierData(NamedTuple):
    v: Tensor  # [photos, W]
    present: Tensor  # by the labels, [photos, objects]
    absent: Tensor  # [photos, objects]
    triple_photos: Tensor  # for each of a user's triples, its index in v
    triple_texts: Tensor  # its t and t_h, [triples, 2, W]


def list_blank_examples() -> list[Example]:
    """Photos seldom show nothing, so F also trains on images of one color, which have no object."""
    return [
        Example(Image.new("RGB", (64, 64), color), color, "", absent=frozenset(OBJECTS))
        for color in ("black", "white", "silver", "navy", "tan", "green")
    ]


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
        own = [example for example in group if example.kind == "own" and example.hallucination]
        triples += [(index, example.answer, example.hallucination) for example in own]
        confirmed = group[0].present.union(*(find_objects(example.answer) for example in own))
        excluded = group[0].absent.union(
            *(
                find_objects(example.hallucination) - find_objects(example.question)
                for example in own
            )
        )
        present.append([name in confirmed for name in objects])
        absent.append([name in excluded and name not in confirmed for name in objects])
    texts = [text for _, *pair in triples for text in pair]
    t = encoders.encode_texts(texts) if texts else v[:0]
    indices = torch.tensor([index for index, *_ in triples], dtype=torch.long)
    return VerifierData(
        v, torch.tensor(present), torch.tensor(absent), indices, t.view(-1, 2, v.shape[1])
    )


def compute_label_weights(data: VerifierData) -> tuple[Tensor, Tensor]:
    """Return the weights of the present labels and of the absent ones: [photos, objects] each.

    An object's absent labels weigh at least as much as its present ones. Otherwise F would accept
    a person in any image, because most photos have one.
    """
    present = data.present / data.present.sum().clamp(min=1)
    absent = ABSENT_WEIGHT * data.absent / data.absent.sum().clamp(min=1)
    absent = absent.maximum(data.absent * present.sum(0) / data.absent.sum(0).clamp(min=1))
    return len(data.v) * present, len(data.v) * absent


def train_verifier(verifier: Verifier, data: VerifierData, settings: Settings) -> None:
    """Minimize line 7, on the labels of objects and on any triples."""
    head = verifier.projection_head
    optimizer = torch.optim.Adam([head.weight], settings.matrix_lr)
    optimizer.add_param_group({"params": [head.bias], "lr": settings.bias_lr})
    weights = torch.stack(compute_label_weights(data))  # [2, photos, objects]
    for _ in range(settings.verifier_steps):
        batch = torch.randint(len(data.v), (BATCH_SIZE,))
        losses = torch.stack(verifier.compute_losses(data.v[batch]))
        loss = (weights[:, batch].to(losses.device) * losses).sum() / BATCH_SIZE
        if len(data.triple_photos):
            batch = torch.randint(len(data.triple_photos), (BATCH_SIZE,))
            v = data.v[data.triple_photos[batch]]
            loss += verifier.compute_triple_losses(v, data.triple_texts[batch]).mean()
        hsclrl.descend(loss, optimizer)
