"""The paper as an executable spec. Test names give the line of Algorithm 1, and the section."""

import inspect
import math
from functools import partial

import pytest
import torch
from pytest import approx
from torch import tensor
from torch.testing import assert_close

import hsclrl
from hsclrl import (
    Agent,
    ColorEnv,
    LanguageModel,
    ProjectionHead,
    ReplayBuffer,
    Settings,
    VisualEncoder,
    cosine_similarity,
    discounted_returns,
    hscl_loss,
    hscl_reward,
    normalize_advantages,
    reinforce_loss,
    train,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def build_agent(**kwargs):
    return Agent(ColorEnv.STATEMENTS, ColorEnv.CLAIMS, 7, size=3, patch=1, width=32, **kwargs)


def compute_printed_loss(v, t, t_h, tau):
    """Line 7 as the paper prints it, on Python floats."""

    def sim(a, b):
        return math.sumprod(a, b) / math.hypot(*a) / math.hypot(*b)

    positive = math.exp(sim(v.tolist(), t.tolist()) / tau)
    negative = math.exp(sim(v.tolist(), t_h.tolist()) / tau)
    return -math.log(positive / (positive + negative))


def encode_texts(model, *texts):
    return model(model.tokenize(texts))


def compute_printed_losses(agent, state, pairs):
    """Line 7 for each image and each pair (T, T_h), from the agent's V, L and F: [B, K]."""
    v_proj = agent.projection_head(agent.visual_encoder(state["image"]))
    embeddings = [encode_texts(agent.language_model, *pair) for pair in pairs]
    return tensor([[compute_printed_loss(v, *x, agent.tau) for x in embeddings] for v in v_proj])


def normalize_gradient(x):
    """A sum and a mean over the steps differ by a factor, which the learning rate absorbs."""
    return (x / x.norm()).tolist()


class CounterEnv:
    """One environment, whose state counts up from 10 times the episode index. Each reward is 1."""

    def __init__(self, length, truncate=False):
        self.length = length
        self.truncate = truncate
        self.x = 0
        self.actions = []

    def reset(self):
        self.x = math.ceil(self.x / 10) * 10  # as in Gymnasium, it always starts a new episode
        return {"x": tensor([self.x])}

    def step(self, actions):
        self.x += 1
        self.actions += actions.tolist()
        done = tensor([self.x % 10 == self.length])
        truncated = done & self.truncate
        return {"x": tensor([self.x])}, torch.ones(1), done & ~truncated, truncated


class TabularAgent(torch.nn.Module):
    """An agent for CounterEnv that takes the action -x. After SGD, its tables hold gradients."""

    def __init__(self):
        super().__init__()
        self.log_probs = torch.nn.Parameter(torch.zeros(100))
        self.losses = torch.nn.Parameter(torch.zeros(100))  # L_HSCL in each state

    def act(self, state):
        return -state["x"], tensor([0.25])

    def evaluate_actions(self, state, actions):
        return self.log_probs[state["x"]], self.losses[state["x"]].mean()


def train_tabular(agent, env, steps, update_fn=hsclrl.update, **changes):
    """`train` without choices 7 and 8, unless `changes` turn them on."""
    printed = {"rollout": 3, "max_rollout": 0, "normalize_returns": False, "beta": 0, "gamma": 1}
    optimizer = torch.optim.SGD(agent.parameters(), lr=1)
    return train(agent, env, optimizer, Settings(**printed | changes), steps, update_fn=update_fn)


def record_rollouts(env, steps, **changes):
    """Return the transitions that each update is given."""

    def read_rollout(agent, optimizer, settings, buffer, n):
        s, a, r, s_next, *_ = buffer.newest(n)
        fields = {"s": s["x"], "a": a, "r": r, "s'": s_next["x"]}
        return {name: x.flatten().tolist() for name, x in fields.items()}

    return list(train_tabular(TabularAgent(), env, steps, read_rollout, **changes))


def fill_buffer():
    buffer = ReplayBuffer(capacity=3)
    for k in range(5):
        buffer.add({"x": tensor(k)}, tensor(10 + k), tensor(20 + k), {"x": tensor(k + 1)})
    return buffer


# Algorithm 1


def test_line_1_agent_has_v_l_f_and_pi():
    networks = [name for name, _ in build_agent().named_children()]
    assert networks == ["visual_encoder", "language_model", "projection_head", "policy_head"]


def test_line_2_v_depends_on_every_patch_of_its_own_image():
    images = torch.randint(256, (1, 6, 8, 3), dtype=torch.uint8).repeat(14, 1, 1, 1)
    for patch in range(12):
        images[patch, patch // 4 * 2, patch % 4 * 2] += 128
    v = VisualEncoder(size=(6, 8), patch=2, channels=16, width=8)(images)
    assert v.shape == (14, 8)
    assert_close(v[12], v[13])
    assert (v[:12] - v[13]).norm(dim=1).min().item() > 1e-3


def test_line_3_t_depends_on_the_words_and_their_order():
    model = LanguageModel(["cow eats plant", "zombie"], width=16)
    t = encode_texts(model, "cow eats plant", "plant eats cow", "zombie eats cow", "cow")
    assert t.shape == (4, 16)
    assert torch.pdist(t).min().item() > 0.1


def test_line_4_negation_is_not_a_constant_offset():
    texts = ["can sleep", "cannot sleep", "can drink", "cannot drink"]
    t = encode_texts(LanguageModel(texts, width=16), *texts)
    assert torch.dist(t[0] - t[1], t[2] - t[3]).item() > 0.05


def test_lines_3_and_4_agent_pairs_each_claim_with_its_negation():
    agent = build_agent()
    state = ColorEnv(num_envs=4).reset()
    expected = compute_printed_losses(agent, state, ColorEnv.CLAIMS)
    assert_close(agent(state).claim_losses, expected, atol=1e-4, rtol=0)


def test_line_5_f_projects_v_into_the_text_space():
    assert ProjectionHead(3, 2)(torch.ones(5, 3)).shape == (5, 2)
    agent = build_agent()
    torch.nn.init.zeros_(agent.projection_head.weight)  # v' is then F's bias, for every image
    losses = agent(ColorEnv().reset()).claim_losses
    assert_close(losses, losses[:1].expand(64, 6))


def test_line_6_and_section_3_1_1_similarity_is_the_cosine():
    a = tensor([[3.0, 4], [1, 0], [1, 1]])
    b = tensor([[8.0, 6], [0, 5], [-2, -2]])
    assert cosine_similarity(a, b).tolist() == approx([24 / 25, 0, -1], abs=1e-5)
    assert cosine_similarity(a[:, None], b).shape == (3, 3)


@pytest.mark.parametrize("tau", [0.05, 0.5, 2])
def test_line_7_and_section_3_1_2_loss_is_the_printed_formula(tau):
    v, t, t_h = torch.randn(3, 20, 5, dtype=torch.float64)
    expected = [compute_printed_loss(*sample, tau) for sample in zip(v, t, t_h, strict=True)]
    assert hscl_loss(v, t, t_h, tau).tolist() == approx(expected, abs=1e-5)


def test_line_7_is_finite_at_small_tau():
    v = tensor([[1.0, 0], [-1, 0]])
    assert hscl_loss(v, v[0], v[1], tau=1e-3).tolist() == approx([0, 2000], abs=1e-2)


def test_line_7_takes_the_true_text_of_each_pair_as_t():
    agent = build_agent(tau=0.3)
    state = ColorEnv(num_envs=4).reset()
    if_true = compute_printed_losses(agent, state, ColorEnv.CLAIMS)
    if_false = compute_printed_losses(agent, state, [pair[::-1] for pair in ColorEnv.CLAIMS])
    _, loss = agent.evaluate_actions(state, agent.act(state)[0])
    assert_close(loss, torch.where(state["truth"], if_true, if_false).mean(), atol=1e-4, rtol=0)


def test_line_7_averages_only_the_claims_that_have_a_label():
    agent = build_agent()
    state = ColorEnv(num_envs=2).reset() | {"label_weights": torch.zeros(2, 6)}
    actions = tensor([0, 0])
    assert agent.evaluate_actions(state, actions)[1].item() == 0
    state["label_weights"][[0, 1], [2, 4]] = tensor([1, 0.5])
    losses = hsclrl.compute_label_losses(*agent(state)[1:3], state["truth"])
    assert_close(agent.evaluate_actions(state, actions)[1], (losses[0, 2] + losses[1, 4] / 2) / 2)


def list_networks_with_gradients(agent):
    return {name.split(".")[0] for name, x in agent.named_parameters() if x.grad is not None}


def test_line_7_trains_v_l_and_f():
    agent = build_agent()
    state = ColorEnv().reset()
    agent.evaluate_actions(state, agent.act(state)[0])[1].backward()
    expected = {"visual_encoder", "language_model", "projection_head"}
    assert list_networks_with_gradients(agent) == expected


@pytest.mark.parametrize(("replay", "expected"), [(0, [3, 4, 5]), (200, [0, 1, 2, 3, 4, 5])])
def test_line_7_and_line_14_update_minimizes_the_loss_on_the_rollout_or_on_all_of_d(
    replay, expected
):
    agent = TabularAgent()
    updates = train_tabular(agent, CounterEnv(9), steps=6, replay=replay)
    next(updates)
    agent.losses.data.zero_()
    next(updates)
    assert (agent.losses < 0).nonzero().flatten().tolist() == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("image", True), ("caption", True), ("truth", False)]
)
def test_line_8_pi_reads_the_image_and_the_text_but_not_the_labels(name, expected):
    agent = build_agent()
    state = ColorEnv().reset()
    inverted = state | {name: state[name].logical_not().to(state[name].dtype)}
    assert (not torch.equal(agent(state).logits, agent(inverted).logits)) == expected


def test_lines_9_10_16_and_17_run_exactly_the_given_steps_across_episodes():
    rollouts = record_rollouts(CounterEnv(length=2), steps=7)
    assert [rollout["s"] for rollout in rollouts] == [[0, 1, 10], [11, 20, 21], [30]]


def test_line_11_actions_are_sampled_from_the_policy():
    agent = build_agent(tau=0.5)
    agent.policy_head[-1].bias.data = torch.randn(7)
    state = ColorEnv(num_envs=1).reset()
    pi = agent(state).logits[0].softmax(0)
    claim_losses = compute_printed_losses(agent, state, ColorEnv.CLAIMS)[0]
    batch = {name: x.expand(20_000, *x.shape[1:]) for name, x in state.items()}
    actions, losses = agent.act(batch)
    assert (actions.bincount(minlength=7) / 20_000).tolist() == approx(pi.tolist(), abs=0.015)
    assert_close(losses, tensor([0, *claim_losses])[actions], atol=1e-4, rtol=0)
    assert_close(agent.evaluate_actions(batch, actions)[0], pi.log()[actions], atol=1e-4, rtol=0)


def test_line_12_and_section_3_2_2_reward_is_the_negative_loss():
    assert hscl_reward(tensor([0.5, 2]), torch.zeros(2), beta=1).tolist() == [-0.5, -2]
    assert record_rollouts(CounterEnv(length=9), steps=3, beta=2)[0]["r"] == [1 - 2 * 0.25] * 3


def test_line_13_buffer_keeps_the_newest_transitions_in_order():
    states, actions, rewards, next_states = fill_buffer().newest(2)
    assert len(fill_buffer()) == 3
    assert (states["x"].tolist(), next_states["x"].tolist()) == ([3, 4], [4, 5])
    assert (actions.tolist(), rewards.tolist()) == ([13, 14], [23, 24])


def test_line_13_sample_returns_whole_transitions_from_the_whole_buffer():
    sampled = set()
    for _ in range(30):
        states, actions, _, _ = fill_buffer().sample(2)
        assert actions.shape == (2,)
        sampled |= set(zip(states["x"].tolist(), actions.tolist(), strict=True))
    assert sampled == {(2, 12), (3, 13), (4, 14)}


def test_line_13_action_is_stored_with_the_states_before_and_after_it():
    env = CounterEnv(length=2)
    (rollout,) = record_rollouts(env, steps=3)
    assert rollout == {"s": [0, 1, 10], "a": [0, -1, -10], "r": [1, 1, 1], "s'": [1, 2, 11]}
    assert env.actions == rollout["a"]


def test_line_13_labels_that_a_step_reveals_are_stored_with_the_state_before_it():
    class LabellingEnv(CounterEnv):
        def step(self, actions):
            return *super().step(actions), {"truth": tensor([10 * self.x])}

    def read_states(agent, optimizer, settings, buffer, n):
        return {name: x.flatten().tolist() for name, x in buffer.newest(n)[0].items()}

    (states,) = train_tabular(TabularAgent(), LabellingEnv(9), 3, read_states)
    assert states == {"x": [0, 1, 2], "truth": [10, 20, 30]}


def test_line_14_and_section_3_2_1_returns_are_discounted_sums_within_an_episode():
    rewards = tensor([[1.0, 1], [2, 2], [4, 4]])
    dones = tensor([[False, False], [False, True], [False, False]])
    assert discounted_returns(rewards, dones, 0.5).tolist() == [[3, 2], [4, 2], [4, 4]]


def test_line_14_loss_weights_each_log_probability_by_its_return():
    log_probs = tensor([-1.0, -2], requires_grad=True)
    reinforce_loss(log_probs, tensor([3.0, 4])).backward()
    assert normalize_gradient(log_probs.grad) == approx([-0.6, -0.8])


def test_line_14_and_section_3_2_3_reinforce_estimates_the_exact_gradient():
    # Two steps. The first action selects the second state; the reward is rewards[state, action].
    theta = torch.randn(3, 2, requires_grad=True)
    rewards = tensor([[1.0, 0], [0, 1], [3, -1]])
    pi = theta.softmax(-1)
    mean_rewards = (pi * rewards).sum(-1)
    (exact,) = torch.autograd.grad(mean_rewards[0] + pi[0] @ mean_rewards[1:], theta)

    first = pi[0].multinomial(200_000, replacement=True)
    states = torch.stack([0 * first, 1 + first])
    actions = torch.stack([first, pi[1 + first].multinomial(1)[:, 0]])
    returns = discounted_returns(rewards[states, actions], states > 0, gamma=1)
    loss = reinforce_loss(theta.log_softmax(-1)[states, actions], returns)
    (estimate,) = torch.autograd.grad(-loss, theta)
    expected = normalize_gradient(exact.flatten())
    assert normalize_gradient(estimate.flatten()) == approx(expected, abs=0.02)


def test_line_14_and_section_3_2_3_returns_get_no_gradient():
    log_probs = torch.ones(2, requires_grad=True)
    returns = torch.ones(2, requires_grad=True)
    reinforce_loss(log_probs, returns).backward()
    assert returns.grad is None


@pytest.mark.parametrize("truncate", [False, True])
def test_line_14_update_raises_each_log_probability_by_its_return(truncate):
    agent = TabularAgent()
    list(train_tabular(agent, CounterEnv(3, truncate), steps=6, rollout=6, gamma=0.5))
    expected = normalize_gradient(tensor([1.75, 1.5, 1, 1.75, 1.5, 1]))
    assert normalize_gradient(agent.log_probs[[0, 1, 2, 10, 11, 12]]) == approx(expected)


def test_line_14_update_uses_only_its_own_rollout_and_its_own_gradient():
    agent = TabularAgent()
    list(train_tabular(agent, CounterEnv(length=3), steps=6))
    expected = normalize_gradient(tensor([3.0, 2, 1, 3, 2, 1]))
    assert normalize_gradient(agent.log_probs[[0, 1, 2, 10, 11, 12]]) == approx(expected)


def test_line_14_update_takes_another_estimator_and_further_losses():
    agent = TabularAgent()
    update_fn = partial(
        hsclrl.update,
        advantage_fn=lambda rollout, _: (tensor([3.0, 6, 9]), {"critic": agent.losses[50] + 2}),
        loss_fn=lambda rollout: {"penalty": agent.losses[60] + 5},
        loss_weights={"penalty": 0.25, "hscl_loss": 0},
    )
    (log,) = train_tabular(agent, CounterEnv(length=9), 3, update_fn)
    assert log == {"reward": 1, "hscl_loss": 0, "critic": 2, "penalty": 5}
    assert agent.log_probs[:3].tolist() == approx([1, 2, 3])
    assert agent.losses[[0, 50, 60]].tolist() == [0, -1, -0.25]


def test_line_14_does_not_train_f():
    agent = build_agent()
    state = ColorEnv().reset()
    agent.evaluate_actions(state, agent.act(state)[0])[0].sum().backward()
    assert list_networks_with_gradients(agent) == {
        "visual_encoder",
        "language_model",
        "policy_head",
    }


def test_line_15_next_state_becomes_the_state():
    rollouts = record_rollouts(CounterEnv(length=9), steps=6)
    assert [rollout["s"] for rollout in rollouts] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.slow
def test_line_18_demo_learns_to_describe_an_image_and_stop(capsys):
    hsclrl.main()
    lines = capsys.readouterr().out.replace("%", "").splitlines()
    initial_rate, _, _ = map(int, lines[0].split()[5::2])
    hallucination_rate, recall, stop_rate = map(int, lines[-1].split()[5::2])
    assert initial_rate > 40
    assert hallucination_rate < 5
    assert recall > 80  # naming one color would give 40%
    assert stop_rate > 90


# The choices that the paper leaves open


def test_choice_6_initial_v_depends_on_one_pixel_and_pi_is_nearly_uniform():
    images = torch.eye(36).view(36, 6, 6, 1).expand(-1, -1, -1, 3)
    v = VisualEncoder(6, patch=1, channels=16, width=256)(images)
    assert cosine_similarity(v[:, None], v).mean().item() < 0.6
    assert build_agent()(ColorEnv().reset()).logits.abs().max().item() < 0.1


def test_choice_7_returns_are_normalized_over_the_batch():
    agent = TabularAgent()
    list(train_tabular(agent, CounterEnv(length=3), steps=3, normalize_returns=True))
    assert agent.log_probs[:3].tolist() == approx([1.5**0.5 / 3, 0, -(1.5**0.5) / 3], abs=1e-6)


def test_choice_7_does_not_amplify_rounding_error():
    for rewards in (-3 * torch.rand(200, 6, 1)).expand(-1, -1, 7):
        baseline = rewards.mean(1, keepdim=True)
        assert normalize_advantages(rewards - baseline, baseline).abs().max().item() == 0
    assert normalize_advantages(tensor([1e-9, 3e-9])).tolist() == approx([-1, 1])


@pytest.mark.parametrize(
    ("length", "steps", "expected"),
    [
        (1, 9, [3, 3, 3]),  # never shorter than `rollout`
        (5, 15, [5, 5, 5]),
        (2, 14, [3, 3, 3, 5]),  # nor is the last one
        (9, 20, [7, 7, 6]),  # never longer than `max_rollout`
    ],
)
def test_choice_8_rollout_continues_until_it_holds_a_whole_episode(length, steps, expected):
    rollouts = record_rollouts(CounterEnv(length), steps, max_rollout=7)
    assert [len(rollout["s"]) for rollout in rollouts] == expected


# Default settings learn


class CoinEnv:
    """Walk to a coin on a 6x6 board. A move claims that the coin lies in its direction."""

    CLAIMS = tuple((f"coin is {x}", f"coin is not {x}") for x in ("up", "down", "left", "right"))
    MOVES = tensor([[-1, 0], [1, 0], [0, -1], [0, 1]])

    def __init__(self):
        self.position = torch.randint(6, (64, 2))
        self.coin = self.position.clone()
        self.rewards = []

    def get_state(self):
        image = torch.zeros(64, 6, 6, 3)
        image[range(64), *self.position.T, 0] = 1
        image[range(64), *self.coin.T, 1] = 1
        truth = (self.coin - self.position) @ self.MOVES.T > 0
        return {"image": image, "caption": torch.ones(64, 1), "truth": truth}

    def reset(self):
        while (collected := (self.position == self.coin).all(1)).any():
            self.coin[collected] = torch.randint_like(self.coin[collected], 6)
        return self.get_state()

    def step(self, actions):
        self.position = (self.position + self.MOVES[actions]).clamp(0, 5)
        collected = (self.position == self.coin).all(1)
        self.rewards.append(collected.float())
        return self.get_state(), collected.float(), collected, torch.zeros_like(collected)


class DelayedRewardEnv:
    """The first frame has one of two colors. If the first action matches, step 25 gives 1."""

    CLAIMS = (("it is bright", "it is not bright"),)  # true on the first step: no help with it

    def __init__(self):
        self.time = 0
        self.rewards = []

    def get_state(self):
        image = torch.zeros(64, 6, 6, 3)
        image[range(64), :, :, self.color] = float(self.time == 0)
        truth = torch.full((64, 1), self.time == 0)
        return {"image": image, "caption": torch.ones(64, 1), "truth": truth}

    def reset(self):
        self.time = 0
        self.color = torch.randint(2, (64,))
        return self.get_state()

    def step(self, actions):
        if self.time == 0:
            self.is_correct = actions == self.color
        self.time += 1
        terminated = torch.full((64,), self.time == 25)
        self.rewards.append((terminated & self.is_correct).float())
        return self.get_state(), self.rewards[-1], terminated, torch.zeros_like(terminated)


def measure_final_reward(env, action_count, settings):
    """Train for 3,200 steps, and return the mean task reward of the last 200."""
    agent = Agent(["collect the reward"], env.CLAIMS, action_count, size=6, patch=1)
    list(train(agent, env, torch.optim.Adam(agent.parameters()), settings, steps=3200))
    return torch.stack(env.rewards[-200:]).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_default_settings_learn_to_chase_a_coin(seed):
    torch.manual_seed(seed)
    steps_per_coin = 1 / measure_final_reward(CoinEnv(), 4, Settings())
    assert steps_per_coin <= 7  # the optimum is 4, and a random walk takes about 70


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_default_settings_learn_from_a_reward_24_steps_late(seed):
    torch.manual_seed(seed)
    assert 25 * measure_final_reward(DelayedRewardEnv(), 2, Settings()) > 0.9  # chance is 0.5


@pytest.mark.slow
def test_reward_24_steps_late_is_not_learned_without_choice_8():
    assert 25 * measure_final_reward(DelayedRewardEnv(), 2, Settings(max_rollout=0)) < 0.75


# On a reader's own tensors, texts and environments


def test_language_model_ignores_case_punctuation_and_unknown_words():
    model = LanguageModel(["a red circle", "a blue square"], width=16)
    variants = "A red circle", "a red circle.", "a shiny red circle!"
    t = encode_texts(model, *variants, "", "a red circle, a blue square " * 50)
    assert_close(t[:3], encode_texts(model, "a red circle").expand(3, -1))
    assert t.isnan().sum().item() == 0


@pytest.mark.parametrize(
    "texts",
    [
        ("go ←", "go →"),
        ("reward -1", "reward +1", "reward 1"),
        ("x > 0", "x < 0", "x != 0", "x = 0"),
        ("काल", "कील"),
    ],
)
def test_tokenizer_keeps_symbols_and_combining_marks(texts):
    assert len(LanguageModel(texts, width=4).tokenize(texts).unique(dim=0)) == len(texts)


@pytest.mark.parametrize("template", ["{} {}", "the {} {} is a", "a a a a {} {}"])
def test_language_model_generalizes_to_shifted_words(template):
    objects = [
        (color, shape) for color in ColorEnv.COLORS for shape in ("circle", "square", "star")
    ]
    texts = ["a {} {}".format(*words) for words in objects]
    model = LanguageModel([*texts, "the is"], width=32)
    v = torch.randn(18, 32)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        t = encode_texts(model, *texts)
        hsclrl.descend(hscl_loss(v[:, None], t[:, None], t, 0.1).mean(), optimizer)
    t = encode_texts(model, *(template.format(*words) for words in objects))
    nearest = cosine_similarity(v, t[:, None]).argmax(1)
    assert (nearest == torch.arange(18)).sum().item() >= 16


def test_float_and_uint8_images_give_the_same_v():
    encoder = VisualEncoder(6, 2, 4, 8)
    images = torch.randint(256, (2, 6, 6, 3)).byte()
    assert_close(encoder(images.double() / 255), encoder(images))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_loss_and_gradient_are_finite_for_zero_and_large_vectors(dtype):
    v = tensor([[6e4, 0], [-1, 0], [0, 0]], dtype=dtype, requires_grad=True)
    loss = hscl_loss(v, tensor([1, 0], dtype=dtype), tensor([0, 0], dtype=dtype), tau=1e-3)
    assert loss.tolist() == approx([0, 1e3, math.log(2)])
    assert torch.autograd.grad(loss.sum(), v)[0].tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_does_not_change_the_loss(dtype, device):
    v, t, t_h = 20 * torch.randn(3, 4, 512, device=device)
    with torch.autocast(device, dtype):
        similarity = cosine_similarity(v, v)
        loss = hscl_loss(v, t, t_h, tau=0.01)
    assert similarity.tolist() == approx([1] * 4)
    assert_close(loss, hscl_loss(v, t, t_h, tau=0.01))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_returns_are_accurate_in_any_dtype(dtype):
    ones = torch.ones(1000, dtype=dtype)
    assert discounted_returns(ones, 0 * ones, 0.99)[0].item() == approx(100, abs=0.01)
    assert discounted_returns(ones[:3], tensor([0, 1, 0], dtype=dtype), 0.5).tolist() == [1.5, 1, 1]


def test_buffer_stores_detached_copies():
    buffer = ReplayBuffer(3)
    x = torch.zeros(())
    for _ in range(3):
        buffer.add({"x": x.add_(1)}, x, torch.ones((), requires_grad=True), x)
    states, actions, rewards, _ = buffer.newest(3)
    assert states["x"].tolist() == actions.tolist() == [1, 2, 3]
    assert not rewards.requires_grad


class InPlaceCounterEnv(CounterEnv):
    """It overwrites one state tensor, and its flags are integers."""

    def __init__(self, length):
        super().__init__(length)
        self.state = {"x": tensor([0])}

    def reset(self):
        self.state["x"][:] = super().reset()["x"]
        return self.state

    def step(self, actions):
        state, rewards, terminated, truncated = super().step(actions)
        self.state["x"][:] = state["x"]
        return self.state, rewards, terminated.long(), truncated.long()


def test_environment_may_overwrite_its_state_in_place():
    assert record_rollouts(InPlaceCounterEnv(2), steps=7) == record_rollouts(CounterEnv(2), steps=7)


class NumpyColorEnv(ColorEnv):
    """It returns NumPy arrays, and its rewards are bool."""

    def get_state(self):
        return {name: x.numpy() for name, x in super().get_state().items()}

    def step(self, actions):
        state, rewards, terminated, truncated = super().step(actions)
        return state, rewards.numpy() > 0, terminated.numpy(), truncated.numpy()


def test_environment_may_return_numpy_arrays_and_bool_rewards():
    agent = build_agent()
    optimizer = torch.optim.Adam(agent.parameters())
    (log,) = train(agent, NumpyColorEnv(), optimizer, Settings(beta=0), steps=1)
    assert log["reward"] == approx(6 / 7, abs=0.15)  # a uniform policy names a color that often


def test_environment_may_return_negative_strides_and_a_scalar_flag_and_steps_may_be_a_float():
    class ScalarFlagEnv(NumpyColorEnv):
        def get_state(self):
            return {name: x[..., ::-1] for name, x in super().get_state().items()}

        def step(self, actions):
            return *super().step(actions)[:3], False

    def read_shape(agent, optimizer, settings, buffer, n):
        return buffer.newest(n)[5].shape

    logs = train(build_agent(), ScalarFlagEnv(8), None, Settings(), 1.6e1, update_fn=read_shape)
    assert list(logs) == [(16, 8)]


def test_row_with_every_action_masked_is_reported():
    with pytest.raises(FloatingPointError, match="a row is all masked"):
        hsclrl.categorical(tensor([[0, -math.inf], [-math.inf, -math.inf]]))


@needs_cuda
def test_agent_on_cuda_trains_in_an_environment_on_the_cpu():
    agent = build_agent().cuda()
    (log,) = train(agent, ColorEnv(), torch.optim.Adam(agent.parameters()), Settings(), steps=16)
    assert log["hscl_loss"] > 0


class NanCaptionEnv(ColorEnv):
    def step(self, actions):
        state, *outcome = super().step(actions)
        self.get_state = lambda: state | {"caption": torch.full((64, 7), math.nan)}
        return self.get_state(), *outcome


def test_nan_in_a_state_is_not_reported_as_a_bad_reset():
    env = NanCaptionEnv()
    env.reset = lambda: env.get_state()
    with pytest.raises(FloatingPointError, match="an input is NaN"):
        next(train(build_agent(), env, None, Settings(), steps=9))


class ResetAllEnv(ColorEnv):
    def reset(self):
        self.done[:] = True  # as a Gymnasium vector environment does
        return super().reset()


X = torch.ones(4)
INVALID_CALLS = {
    r"returns must be \[4, 1\], got \[4\]": lambda: reinforce_loss(X[:, None], X),
    r"dones must be \[4, 1\]": lambda: discounted_returns(X[:, None], X, 1),
    r"rewards must be \[4\]": lambda: hscl_reward(X, X[:, None], 1),
    "one width, got 1 and 4": lambda: cosine_similarity(X[:, None], X),
    "tau must be positive": lambda: hscl_loss(X, X, X, 0),
    "capacity must be at least 1": lambda: ReplayBuffer(0),
    "length 3, got 0": lambda: fill_buffer().newest(0),
    "length 3, got 4": lambda: fill_buffer().newest(4),
    "got 1 and 0": lambda: ReplayBuffer(1).sample(1),
    "from 0 to 1": lambda: VisualEncoder(3, 1, 4, 8)(torch.full((1, 3, 3, 3), 255.0)),
    r"got \[1, 4, 3, 3\]": lambda: VisualEncoder((3, 4), 1, 4, 8)(torch.zeros(1, 4, 3, 3)),
    "size must be at least": lambda: VisualEncoder(4, 2, 4, 8),
    "the same tokens": lambda: Agent([], [("Go!", "go?")], 1, 3, 1),
    r"\[2, 2, 3\] dimensions": lambda: hscl_loss(*torch.ones(2, 4, 8), torch.ones(4, 4, 8), 1),
    r"\[3, 2, 3\] dimensions": lambda: hscl_loss(
        torch.ones(4, 1, 8), torch.ones(4, 8), torch.ones(4, 4, 8), 1
    ),
    r"0 and 1, got \[-1.0\]": lambda: hsclrl.compute_label_losses(X, X, -X),
    r"0 and 1, got \[0.25\]": lambda: hsclrl.compute_label_losses(X, X, X / 4),
    "not NaN": lambda: VisualEncoder(3, 1, 4, 8)(torch.full((1, 3, 3, 3), math.nan)),
    "actions=2 claims, got 6": lambda: Agent([], ColorEnv.CLAIMS, 2, 3, 1),
    "truth must be": lambda: build_agent().evaluate_actions(ColorEnv(4).reset() | {"truth": X}, X),
    "steps must be a whole number": lambda: record_rollouts(CounterEnv(2), 2.5),
    "label_weights must be": lambda: hsclrl.average_losses(X[:, None], X),
    "rollout must be at least 1": lambda: record_rollouts(CounterEnv(2), 3, rollout=-1),
    "was not done": lambda: next(train(build_agent(), ResetAllEnv(), None, Settings(), 9)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_value_error(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_non_finite_loss_raises_before_the_weights_change():
    agent = TabularAgent()
    agent.losses.data[1] = math.nan
    with pytest.raises(FloatingPointError):
        next(train_tabular(agent, CounterEnv(9), steps=3))
    assert agent.log_probs.count_nonzero().item() == 0


@pytest.mark.parametrize("device", DEVICES)
def test_pasted_functions_need_only_torch(device):
    def paste_source(*definitions):
        namespace = {"torch": torch}
        exec("".join(map(inspect.getsource, definitions)), namespace)
        return namespace[definitions[-1].__name__]

    x = torch.ones(2, 4, device=device)
    assert paste_source(cosine_similarity)(x, x).tolist() == [1, 1]
    loss = paste_source(cosine_similarity, hscl_loss)(x, x, x, 0.1)
    assert loss.tolist() == approx([math.log(2)] * 2)
    assert paste_source(discounted_returns)(x, 0 * x, 0.5)[:, 0].tolist() == [1.5, 1]
    assert paste_source(reinforce_loss)(x, x).item() == -1
    buffer = paste_source(ReplayBuffer)(1)
    buffer.add(x, x, x, x)
    assert_close(buffer.sample(1)[0], x[None])
