"""Algorithm 1 of "HSCL-RL: Mitigating Hallucinations in Multimodal Large Language Models".

Input: image I, true text T, hallucinated text T_h.   Output: a policy that seldom hallucinates.

 1  initialize encoder V, language model L, head F, policy pi, buffer D      Agent, train
 2  v   <- V(I)                                                              VisualEncoder
 3  t   <- L(T)                                                              LanguageModel
 4  t_h <- L(T_h)                                                            LanguageModel
 5  v'  <- F(v)                                                              ProjectionHead
 6  sim(v', t) <- v'.t / (|v'| |t|), and sim(v', t_h) likewise               cosine_similarity
 7  L_HSCL <- -log(e(t) / (e(t) + e(t_h))), e(x) = exp(sim(v', x) / tau)     hscl_loss
 8  s_0 <- {v, t}                                                            Agent.forward
 9  for each episode:                                                        train
10      for each time step k:                                                train
11          select a ~ pi(a | s)                                             Agent.act
12          execute a, observe s' and the reward r <- -L_HSCL                hscl_reward
13          store (s, a, r, s') in D                                         ReplayBuffer
14          theta <- theta + alpha * grad E[sum_k gamma^k r_k]               update
15          s <- s'                                                          train
16      end for
17  end for
18  return pi

The paper leaves eight choices open. docs/method.md gives the reason for each:
 1  An action makes a claim, which is its T; the claim's negation is its T_h. As printed, line 12
    depends on no action. The text in s is what is known so far, as T would leak the label.
 2  The environment may add a reward of its own, for what section 3.2.1 calls relevance.
 3  Line 14 runs once a rollout, on that rollout's transitions only.
 4  Line 7 is minimized along with it, on labels that say which claims are true.
 5  V, L and pi are small networks, trained from scratch.
 6  V and pi are initialized with orthogonal weights.
 7  Returns are normalized over the batch.
 8  A rollout continues until it holds a whole episode, so that a late reward is credited.

Shapes: N time steps, B environments, A actions, K claims, S statements, W the embedding width.
`python hsclrl.py` runs the demo at the end of this file.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

State = dict[str, Tensor]  # a batch of observations; each tensor is [B, ...]
Losses = dict[str, Tensor]  # scalars, by name
Log = dict[str, float]


# Lines 2-5: the networks


def layer_init(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    """Choice 6. With PyTorch's default, the biases dominate and v barely depends on the image."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class VisualEncoder(nn.Module):
    """Line 2, v = V(I): images [B, height, width, 3], uint8 or from 0 to 1 -> [B, W].

    `size` is (height, width), or one number for a square. Images are cropped to whole patches.
    """

    def __init__(self, size: int | tuple[int, int], patch: int, channels: int, width: int) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        self.width = width
        rows, columns = (side // patch for side in self.size)
        if min(rows, columns) < 3:
            raise ValueError(f"size must be at least 3 * patch = {3 * patch}, got {size}")
        self.layers = nn.Sequential(
            layer_init(nn.Conv2d(3, channels, patch, stride=patch)),  # one embedding per patch
            nn.ReLU(),
            layer_init(nn.Conv2d(channels, channels, 3)),
            nn.ReLU(),
            nn.Flatten(),
            layer_init(nn.Linear(channels * (rows - 2) * (columns - 2), width)),
            nn.LayerNorm(width),
        )

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (*self.size, 3):
            raise ValueError(f"images must be [B, *{self.size}, 3], got {list(images.shape)}")
        if images.dtype == torch.uint8:
            images = images / 255
        elif not 0 <= images.min() <= images.max() <= 1:
            raise ValueError(f"images of dtype {images.dtype} must be from 0 to 1, and not NaN")
        return self.layers(images.float().permute(0, 3, 1, 2))


class LanguageModel(nn.Module):
    """Lines 3 and 4, t = L(T): token ids [S, length], from `tokenize` -> [S, W].

    A text CNN: a convolution over trigrams, then max pooling over positions. So word order
    matters, but absolute position does not. The vocabulary is the words of `texts`.
    """

    def __init__(self, texts: Sequence[str], width: int, word_width: int = 32) -> None:
        super().__init__()
        words = sorted({word for text in texts for word in split_words(text)})
        self.vocabulary = {word: index for index, word in enumerate(words, 1)}  # padding is 0
        self.embedding = nn.Embedding(len(words) + 1, word_width, padding_idx=0)
        self.convolution = nn.Conv1d(word_width, 4 * word_width, 3, padding=1)
        self.output = nn.Sequential(nn.Linear(4 * word_width, width), nn.LayerNorm(width))

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return padded token ids. Case, punctuation and out-of-vocabulary words are ignored."""
        ids = self.vocabulary
        rows = [[ids[word] for word in split_words(text) if word in ids] for text in texts]
        length = max([1, *map(len, rows)])
        padded = [row + [0] * (length - len(row)) for row in rows]
        return torch.tensor(padded, device=self.embedding.weight.device)

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.convolution(self.embedding(tokens).mT).relu()  # [S, channels, length]
        token_mask = (tokens > 0)[:, None]
        return self.output((features * token_mask).amax(-1))


def split_words(text: str) -> list[str]:
    """Return words, in any script, and operators such as the sign of -1. Drop punctuation."""
    word = r"[^\s!-/:-@\[-^`{-~\u2010-\u2027]+"  # \w would drop arrows and combining marks
    return re.findall(rf"{word}|!=|[<>=+*/%&|^~#$@]|(?<![a-z])-", text.casefold())


class ProjectionHead(nn.Linear):
    """Line 5, v' = F(v), a linear map from image space to text space: [..., in] -> [..., out]."""


# Lines 6, 7 and 12: similarity, loss and reward


def cosine_similarity(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Line 6, sim(a, b) = a.b / (|a| |b|): two of [..., W] -> [...]. A zero vector gives 0."""
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a and b must have one width, got {a.shape[-1]} and {b.shape[-1]}")
    dtype = torch.promote_types(torch.result_type(a, b), torch.float32)  # fp16 would overflow
    a = a.to(dtype)
    b = b.to(dtype)
    norms = a.norm(dim=-1) * b.norm(dim=-1)
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum("...w,...w->...", a, b) / torch.where(norms > 0, norms, torch.inf)


def hscl_loss(v_proj: torch.Tensor, t: torch.Tensor, t_h: torch.Tensor, tau: float) -> torch.Tensor:
    """Line 7, one loss per sample: three of [..., W], which broadcast -> [...].

    -log(e^(sim(v', t) / tau) / (e^(sim(v', t) / tau) + e^(sim(v', t_h) / tau)))
        = log(1 + e^((sim(v', t_h) - sim(v', t)) / tau)), a softplus, which cannot overflow.
    """
    if not tau > 0:
        raise ValueError(f"tau must be positive, got {tau}")
    ranks = [x.dim() for x in (v_proj, t, t_h) if x.dim() > 1]
    if ranks != sorted(ranks, reverse=True):  # [B, W] would pair with the K of [B, K, W]
        raise ValueError(f"v_proj, t and t_h have {ranks} dimensions; add one with [:, None]")
    difference = cosine_similarity(v_proj, t_h) - cosine_similarity(v_proj, t)  # line 6
    return torch.nn.functional.softplus(difference / tau)


def hscl_reward(loss: Tensor, task_reward: Tensor, beta: float) -> Tensor:
    """Line 12, r = task_reward - beta * L_HSCL of the action's claim: [B] and [B] -> [B].

    With no task reward and beta = 1 it is the printed r = -L_HSCL.
    """
    if torch.as_tensor(task_reward).shape not in (loss.shape, ()):
        raise ValueError(f"rewards must be {list(loss.shape)}, got {list(task_reward.shape)}")
    return -beta * loss + task_reward


# Line 13: the replay buffer


class ReplayBuffer:
    """Line 13, D: the newest `capacity` transitions (s, a, r, s', and any further fields).

    A field is a tensor or a dict of tensors. Reading n transitions stacks each field to [n, ...].
    """

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, got {capacity}")
        self.transitions: list[tuple] = []
        self.capacity = capacity

    def __len__(self) -> int:
        return len(self.transitions)

    def add(self, s: object, a: object, r: object, s_next: object, *extra: object) -> None:
        def copy_field(field: object) -> object:  # the caller may overwrite its tensors in place
            if isinstance(field, dict):
                return {name: copy_field(x) for name, x in field.items()}
            return torch.as_tensor(field).detach().clone()

        self.transitions.append(tuple(map(copy_field, (s, a, r, s_next, *extra))))
        del self.transitions[: -self.capacity]

    def newest(self, n: int) -> list:
        """Return the last n transitions, oldest first. Line 14 is on-policy, so it reads these."""
        if not 1 <= n <= len(self):
            raise ValueError(f"n must be from 1 to the buffer's length {len(self)}, got {n}")
        return torch.utils.data.default_collate(self.transitions[-n:])

    def sample(self, n: int) -> list:
        """Return n random transitions, with replacement. Line 7's labels hold for any policy."""
        if n < 1 or not self.transitions:
            raise ValueError(f"n and the buffer's length must be positive, got {n} and {len(self)}")
        indices = torch.randint(len(self), (n,)).tolist()
        return torch.utils.data.default_collate([self.transitions[i] for i in indices])


# Line 14: returns and REINFORCE


def discounted_returns(rewards: torch.Tensor, dones: torch.Tensor, gamma: float) -> torch.Tensor:
    """Line 14's sum, R_k = r_k + gamma * R_(k+1), within an episode: [N, ...] each."""
    if rewards.shape != dones.shape:
        raise ValueError(f"dones must be {list(rewards.shape)} as rewards, got {list(dones.shape)}")
    dtype = torch.promote_types(rewards.dtype, torch.float32)  # a bf16 sum loses small terms
    returns = rewards.to(dtype, copy=True)
    for k in reversed(range(len(rewards) - 1)):
        returns[k] += gamma * returns[k + 1] * (dones[k] == 0)
    return returns


def normalize_advantages(advantages: Tensor, baseline: Any = 0) -> Tensor:
    """Choice 7, (x - mean) / std. Zero if x = return - `baseline` varies by rounding error only."""
    magnitude = (advantages.abs() + abs(baseline)).max()
    tolerance = 16 * torch.finfo(advantages.dtype).eps * magnitude
    std = advantages.std(correction=0)
    return torch.where(std <= tolerance, 0, (advantages - advantages.mean()) / std)


def reinforce_loss(log_probs: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    """Line 14 and section 3.2.3, grad J = E[grad log pi(a | s) * R]: two of [...] -> a mean."""
    if log_probs.shape != returns.shape:
        raise ValueError(f"returns must be {list(log_probs.shape)}, got {list(returns.shape)}")
    return -(log_probs * returns.detach()).mean()


# Lines 1-8 and 11: the agent


class PolicyHead(nn.Sequential):
    """pi: s -> logits [B, A]. Another head may read the other arguments, and return values [B]."""

    def __init__(self, input_size: int, width: int, action_count: int) -> None:
        super().__init__(
            layer_init(nn.Linear(input_size, width)),
            nn.ReLU(),
            layer_init(nn.Linear(width, action_count), gain=0.01),  # pi starts nearly uniform
        )

    def forward(self, s: Tensor, state: State, action_losses: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(s), None


class AgentOutput(NamedTuple):
    logits: Tensor  # of pi(. | s), [B, A]
    claim_losses: Tensor  # L_HSCL with each claim as T and its negation as T_h, [B, K]
    negation_losses: Tensor  # L_HSCL with the two swapped, [B, K]
    values: Any = None  # a critic's, [B], if pi's head has one


class Agent(nn.Module):
    """Line 1: V, L, F and a policy pi whose actions make claims about an image.

    `claims` are K pairs such as ("can place table", "cannot place table"). The last K actions claim
    the first text of their pair; any before them claim nothing. A state holds
        image          [B, height, width, 3], I
        caption        [B, S] bool, which of `statements` are known: a question, the answer so far
        truth          [B, K] bool, which claims are true: line 7's labels, never an input to pi
        label_weights  [B, K], optional: 0 or False where a claim has no label

    The keywords replace V, L and pi's head. Another V needs an attribute `width`, that of its v.
    """

    def __init__(
        self,
        statements: Sequence[str],
        claims: Sequence[tuple[str, str]],
        actions: int,
        size: int | tuple[int, int],
        patch: int,
        channels: int = 16,
        width: int = 256,
        tau: float = 0.1,
        *,
        visual_encoder: Any = None,
        language_model_type: type[LanguageModel] = LanguageModel,
        policy_head: Any = None,
    ) -> None:
        super().__init__()
        texts = list_texts(statements, claims, actions)
        self.visual_encoder = visual_encoder or VisualEncoder(size, patch, channels, width)
        v_width = self.visual_encoder.width
        self.language_model = language_model_type(texts, width)
        self.projection_head = ProjectionHead(v_width, width)
        self.policy_head = policy_head or PolicyHead(v_width + width, width, actions)
        self.tokens = nn.Buffer(self.language_model.tokenize(texts))
        self.split_sizes = [len(statements), len(claims), len(claims)]
        self.action_count = actions
        self.tau = tau

    def forward(self, state: State) -> AgentOutput:
        """Lines 2-8."""
        v = self.visual_encoder(state["image"])  # line 2, [B, W]
        texts = self.language_model(self.tokens)  # lines 3 and 4
        statements, t, t_h = texts.split(self.split_sizes)  # [S, W], [K, W] and [K, W]
        v_proj = self.projection_head(v)[:, None]  # line 5, [B, 1, W]
        claim_losses = hscl_loss(v_proj, t, t_h, self.tau)  # lines 6 and 7
        negation_losses = hscl_loss(v_proj, t_h, t, self.tau)
        s = torch.cat([v, state["caption"].float() @ statements], 1)  # line 8
        action_losses = compute_action_losses(claim_losses, self.action_count)
        logits, values = self.policy_head(s, state, action_losses)
        return AgentOutput(logits, claim_losses, negation_losses, values)

    @torch.no_grad()
    def act(self, state: State) -> tuple[Tensor, Tensor]:
        """Line 11, a ~ pi(a | s): return the actions [B], and L_HSCL of each one's claim [B]."""
        output = self(state)
        actions = categorical(output.logits).sample()
        losses = compute_action_losses(output.claim_losses, self.action_count)
        return actions, losses.gather(1, actions[:, None])[:, 0]

    def evaluate_actions(self, state: State, actions: Tensor) -> tuple:
        """Return log pi(a | s) for line 14 [B], and line 7's mean on the labels, a scalar.

        If pi's head has a critic, the AgentOutput follows, for the parts that `update` is given.
        """
        output = self(state)
        log_probs = categorical(output.logits).log_prob(actions)
        losses = compute_label_losses(output.claim_losses, output.negation_losses, state["truth"])
        loss = average_losses(losses, state.get("label_weights", torch.ones_like(losses)))
        return (log_probs, loss) if output.values is None else (log_probs, loss, output)


def list_texts(
    statements: Sequence[str], claims: Sequence[tuple[str, str]], action_count: int
) -> list[str]:
    """Validate `claims`, and return L's input: S statements, K claims, then K negations."""
    if not 1 <= len(claims) <= action_count:
        raise ValueError(f"there must be 1 to actions={action_count} claims, got {len(claims)}")
    for claim, negation in claims:
        if split_words(claim) == split_words(negation):
            raise ValueError(f"claim {claim!r} and its negation {negation!r} have the same tokens")
    return [*statements, *(claim for claim, _ in claims), *(negation for _, negation in claims)]


def compute_action_losses(claim_losses: Tensor, action_count: int) -> Tensor:
    """Choice 1, L_HSCL of each action's claim, or 0 if it makes none: [B, K] -> [B, A]."""
    return nn.functional.pad(claim_losses.detach(), (action_count - claim_losses.shape[1], 0))


def compute_label_losses(claim_losses: Tensor, negation_losses: Tensor, truth: Tensor) -> Tensor:
    """Choice 4, line 7 with the true text of each pair as T: [B, K]."""
    if truth.shape != claim_losses.shape:
        raise ValueError(f"truth must be {list(claim_losses.shape)}, got {list(truth.shape)}")
    if truth.dtype != torch.bool and (truth != truth.bool()).any():
        raise ValueError(f"truth must be bool, or 0 and 1, got {truth.unique().tolist()}")
    return torch.where(truth.bool(), claim_losses, negation_losses)


def average_losses(losses: Tensor, weights: Tensor) -> Tensor:
    """The mean of weights * losses where the weight is not 0, or 0 if none is: [B, K] each."""
    if weights.shape != losses.shape:
        raise ValueError(f"label_weights must be {list(losses.shape)}, got {list(weights.shape)}")
    return (weights * losses).sum() / weights.count_nonzero().clamp(min=1)


def categorical(logits: Tensor) -> Categorical:
    """pi = softmax(logits): [B, A]. An action whose logit is -inf is masked."""
    if logits.is_cpu and not logits.amax(-1).isfinite().all():  # on a GPU, `sample` checks it
        raise FloatingPointError("logits are not finite: a row is all masked, or an input is NaN")
    return Categorical(logits=logits, validate_args=False)


# Lines 9-18: the training loop


@dataclass(kw_only=True)
class Settings:
    rollout: int = 16  # minimum number of time steps between updates
    max_rollout: int = 64  # choice 8 extends a rollout up to this; 0 turns it off
    gamma: float = 0.99  # discount factor
    beta: float = 0.02  # weight of -L_HSCL in the reward; small, so the task reward dominates
    normalize_returns: bool = True  # choice 7
    replay: int = 0  # time steps that line 7 samples from D for an update; 0 uses the rollout
    capacity: int = 256  # time steps that D keeps for `replay`


class Rollout(NamedTuple):
    """Transitions of D, stacked: every tensor is [N, B, ...]."""

    states: State
    actions: Tensor
    rewards: Tensor
    next_states: State
    terminated: Tensor
    truncated: Tensor


def estimate_returns(rollout: Rollout, settings: Settings, *_: AgentOutput) -> tuple[Tensor, dict]:
    """The paper's advantage estimator: return R [N, B], and no loss, as it has nothing to train."""
    dones = (rollout.terminated | rollout.truncated).to(rollout.rewards.device)
    returns = discounted_returns(rollout.rewards, dones, settings.gamma)
    return normalize_advantages(returns) if settings.normalize_returns else returns, {}


def update(
    agent: Any,
    optimizer: Optimizer,
    settings: Settings,
    buffer: ReplayBuffer,
    step_count: int,
    *,
    advantage_fn: Callable[..., tuple[Tensor, Losses]] = estimate_returns,
    loss_fn: Callable[..., Losses] = lambda rollout, *output: {},
    loss_weights: dict[str, float] | None = None,
    max_grad_norm: float = math.inf,
) -> Log:
    """Lines 14 and 7: one gradient step on the newest `step_count` time steps of D.

    A transition is (s, a, r, s', terminated, truncated). Log the mean "reward", and "hscl_loss".
    The keywords are for additions to the paper: another estimator, further losses by name, which
    are logged too, and the weight of any loss whose weight is not 1.
    """
    rollout = Rollout(*buffer.newest(step_count))
    states = flatten_states(rollout.states)  # [N * B, ...]
    actions = rollout.actions.flatten(0, 1)
    log_probs, contrastive_loss, *output = agent.evaluate_actions(states, actions)
    if settings.replay:
        states, actions, *_ = buffer.sample(settings.replay)
        contrastive_loss = agent.evaluate_actions(flatten_states(states), actions.flatten(0, 1))[1]
    advantages, estimator_losses = advantage_fn(rollout, settings, *output)
    losses = {"hscl_loss": contrastive_loss} | estimator_losses | loss_fn(rollout, *output)
    loss = reinforce_loss(log_probs, advantages.flatten())
    for name, term in losses.items():
        loss = loss + (loss_weights or {}).get(name, 1) * term
    descend(loss, optimizer, max_grad_norm)
    log = {"reward": rollout.rewards.mean()} | losses
    return dict(zip(log, torch.stack(list(log.values())).tolist(), strict=True))


def flatten_states(states: State) -> State:
    """[N, B, ...] -> [N * B, ...]."""
    return {name: x.flatten(0, 1) for name, x in states.items()}


def descend(loss: Tensor, optimizer: Optimizer, max_grad_norm: float = math.inf) -> None:
    """One step of gradient descent on `loss`. The gradient's norm is clipped to `max_grad_norm`."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not (loss + nn.utils.clip_grad_norm_(parameters, max_grad_norm)).isfinite():
        raise FloatingPointError("the loss or its gradient is not finite")
    optimizer.step()


class VectorEnv(Protocol):
    """B environments that step together."""

    def reset(self) -> State:
        """Start an episode in each environment that has none running, and return all B states.

        `train` calls it first, and then only after a step on which some episode finished.
        """

    def step(self, actions: Tensor) -> tuple:
        """Return s', the task reward, `terminated` and `truncated`; the last three are [B].

        If only acting shows which claims were true in s, return those labels too, as a fifth value.
        """


def train(
    agent: Any,
    env: VectorEnv,
    optimizer: Optimizer,
    settings: Settings,
    steps: int,
    buffer: ReplayBuffer | None = None,
    update_fn: Callable[..., Log] = update,
) -> Iterator[Log]:
    """Lines 8-18, for `steps` time steps. Yield a log after each update; `agent` ends as pi.

    `agent` needs `act`, and the methods that `update_fn` calls.
    """
    if settings.rollout < 1:
        raise ValueError(f"rollout must be at least 1, got {settings.rollout}")
    if steps != int(steps):
        raise ValueError(f"steps must be a whole number, got {steps}")
    steps = int(steps)
    if buffer is None:
        buffer = build_buffer(settings)  # line 1
    state = copy_state(env.reset())  # line 8
    env_device = next(iter(state.values())).device
    device = next(agent.parameters()).device if isinstance(agent, nn.Module) else env_device
    state = copy_state(state, device)
    done = torch.tensor(True)
    while steps > 0:  # line 9; episodes continue across rollouts
        boundaries = done.int()  # of episodes in this rollout, in each environment
        validate = True
        for n in range(1, min(max(settings.rollout, settings.max_rollout), steps) + 1):  # line 10
            action, loss = agent.act(state)  # line 11
            next_state, *outcome = env.step(action.to(env_device))  # line 12
            next_state = copy_state(next_state, device)
            task_reward, *flags = map(to_tensor, outcome[:3])
            terminated, truncated = ((x != 0).expand_as(loss) for x in flags)
            state |= copy_state(dict(*outcome[3:]), device)  # any labels that acting revealed
            reward = hscl_reward(loss, task_reward.to(device), settings.beta)  # line 12
            buffer.add(state, action, reward, next_state, terminated, truncated)  # line 13
            state = next_state  # line 15
            done = (terminated | truncated).cpu()
            boundaries = boundaries + done
            if done.any():  # lines 16 and 8
                state = reset_finished(env, state, done, validate)
                validate = False  # once a rollout, as it synchronizes with the GPU
            if settings.rollout <= n <= steps - settings.rollout and boundaries.max() >= 2:
                break  # choice 8, unless the last rollout would be shorter than `rollout`
        steps -= n
        yield update_fn(agent, optimizer, settings, buffer, n)  # line 14


def build_buffer(settings: Settings) -> ReplayBuffer:
    """Return a D that holds the longest rollout, or `capacity` steps if line 7 samples from it."""
    replay_capacity = settings.capacity if settings.replay else 0
    return ReplayBuffer(max(settings.rollout, settings.max_rollout, replay_capacity))


def to_tensor(x: Any) -> Tensor:
    """A tensor cannot share a NumPy array with a negative stride, such as image[..., ::-1]."""
    return torch.as_tensor(x.copy() if hasattr(x, "strides") else x)


def copy_state(state: State, device: torch.device | None = None) -> State:
    """An environment may overwrite its tensors or arrays in place."""
    return {name: to_tensor(x).to(device, copy=True) for name, x in state.items()}


def reset_finished(env: VectorEnv, state: State, done: Tensor, validate: bool) -> State:
    """Reset the environments that are `done`. With `validate`, raise if any other one changed."""
    new_state = copy_state(env.reset(), next(iter(state.values())).device)
    if validate:
        changes = [(new_state[name] != x) & (x == x) for name, x in state.items()]  # NaN != NaN
        if torch.stack([x.reshape(len(x), -1).amax(1) for x in changes]).cpu()[:, ~done].any():
            raise ValueError("reset changed the state of an environment that was not done")
    return new_state


# The demo: name the colors in an image, one at a time, then stop


class ColorEnv:
    """An image has three stripes, each in one of six colors. Action 0 stops.

    The task reward is 1 for each new color, present or not, and -0.5 for a repeat, which also
    terminates the episode. So only L_HSCL penalizes naming all six.
    """

    COLORS = ("red", "green", "blue", "yellow", "cyan", "magenta")
    CLAIMS = tuple((f"There is {color}.", f"There is no {color}.") for color in COLORS)
    STATEMENTS = ("Which colors are there?", *(f"I said {color}." for color in COLORS))

    def __init__(self, num_envs: int = 64, device: str = "cpu") -> None:
        rgb = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1], [1, 0, 1]]
        self.palette = torch.tensor(rgb, dtype=torch.float32, device=device)
        self.stripes = torch.zeros(num_envs, 3, dtype=torch.long, device=device)
        self.caption = torch.zeros(num_envs, 7, dtype=torch.bool, device=device)
        self.done = torch.ones(num_envs, dtype=torch.bool, device=device)

    def get_state(self) -> State:
        image = self.palette[self.stripes][:, None].expand(-1, 3, 3, 3)
        truth = nn.functional.one_hot(self.stripes, 6).any(1)
        return {"image": image, "caption": self.caption, "truth": truth}

    def reset(self) -> State:
        self.stripes[self.done] = torch.randint_like(self.stripes[self.done], 6)
        self.caption[self.done] = False
        self.caption[:, 0] = True  # the question
        return self.get_state()

    def step(self, actions: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
        selected = nn.functional.one_hot(actions, 7).bool()
        is_new = (selected & ~self.caption).any(1)
        self.caption |= selected
        self.done = ~is_new
        rewards = torch.where(actions == 0, 0.0, torch.where(is_new, 1.0, -0.5))
        return self.get_state(), rewards, self.done, torch.zeros_like(self.done)


def evaluate_agent(agent: Agent, env: ColorEnv) -> Log:
    """Run one episode in each environment of a new `env`, and grade the colors that were named."""
    state = env.reset()
    running = torch.ones_like(env.done)
    stopped = torch.zeros_like(env.done)
    while running.any():
        actions = agent.act(state)[0] * running  # a finished environment takes action 0
        stopped |= running & (actions == 0)
        state, _, terminated, _ = env.step(actions)
        running &= ~terminated
    named = state["caption"][:, 1:]
    return {
        "hallucination_rate": ((named & ~state["truth"]).sum() / named.sum().clamp(min=1)).item(),
        "recall": ((named & state["truth"]).sum() / state["truth"].sum()).item(),
        "stop_rate": stopped.float().mean().item(),
    }


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = Agent(ColorEnv.STATEMENTS, ColorEnv.CLAIMS, 7, size=3, patch=1, channels=32, width=64)
    optimizer = torch.optim.Adam(agent.to(device).parameters(), lr=1.5e-3)
    settings = Settings(rollout=2, max_rollout=0, gamma=0.5, beta=0.5)
    for index, log in enumerate(train(agent, ColorEnv(256, device), optimizer, settings, 802)):
        if index % 40 == 0:
            metrics = evaluate_agent(agent, ColorEnv(500, device))
            columns = "  ".join(f"{name} {value:4.0%}" for name, value in metrics.items())
            print(f"update {index:3}  L_HSCL {log['hscl_loss']:.3f}  {columns}")


if __name__ == "__main__":
    main()
