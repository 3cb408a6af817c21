"""The starter, and whether the spec accepts correct solutions and rejects typical wrong ones."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import hsclrl
from hsclrl_lab.exercises import spec
from hsclrl_lab.exercises.__main__ import EXERCISES, build_starter, main


def compute_logits(v, t, t_h, tau):
    return torch.stack([F.cosine_similarity(v, x, dim=-1) for x in (t, t_h)], -1) / tau


def compute_printed_loss(v, t, t_h, tau):
    exponentials = compute_logits(v, t, t_h, tau).exp()
    return -(exponentials[..., 0] / exponentials.sum(-1)).log()


def accumulate_backward(rewards, dones, gamma, shift=0):
    dones = dones.roll(shift, 0)
    returns = [torch.zeros_like(rewards[0])]
    for reward, done in zip(rewards.flip(0), dones.flip(0), strict=True):
        returns.insert(0, reward + gamma * returns[0] * ~done)
    return torch.stack(returns[:-1])


def sum_forward(rewards, dones, gamma):
    returns = torch.zeros_like(rewards)
    for k in range(len(rewards)):
        weight = torch.ones_like(rewards[k])
        for j in range(k, len(rewards)):
            returns[k] += weight * rewards[j]
            weight = weight * gamma * ~dones[j]
    return returns


def accumulate_in_place(rewards, dones, gamma):
    return rewards.copy_(accumulate_backward(rewards, dones, gamma))


def build_update(line_7=1, zero_grad=True, whole_buffer=False, truncation=True, reduce=torch.mean):
    def update(agent, optimizer, settings, buffer, n):
        s, a, r, _, terminated, truncated = buffer.newest(len(buffer) if whole_buffer else n)
        returns = sum_forward(r, terminated | truncated & truncation, settings.gamma)
        log_probs, loss = agent.evaluate_actions(hsclrl.flatten_states(s), a.flatten())
        if zero_grad:
            optimizer.zero_grad()
        (line_7 * loss - reduce(log_probs * returns.flatten())).backward()
        optimizer.step()
        return {"reward": r.mean().item(), "hscl_loss": loss.item()}

    return update


def update_step_by_step(agent, optimizer, settings, buffer, n):
    returns = 0
    total = 0
    rewards = []
    losses = []
    for s, a, r, _, terminated, truncated in reversed(buffer.transitions[-n:]):
        returns = r + settings.gamma * returns * ~(terminated | truncated)
        log_probs, loss = agent.evaluate_actions(s, a)
        total = total + loss - (log_probs * returns).mean()
        rewards.append(r.mean().item())
        losses.append(loss.item())
    hsclrl.descend(total / n, optimizer)
    return {"reward": sum(rewards) / n, "hscl_loss": sum(losses) / n}


CORRECT = {
    "cosine_similarity": [
        lambda a, b: F.cosine_similarity(a, b, dim=-1),
        lambda a, b: (a * b).sum(-1) / ((a**2).sum(-1) * (b**2).sum(-1)).sqrt(),
    ],
    "hscl_loss": [
        lambda *x: -compute_logits(*x).log_softmax(-1)[..., 0],
        lambda *x: compute_logits(*x).logsumexp(-1) - compute_logits(*x)[..., 0],
    ],
    "hscl_reward": [
        lambda loss, reward, beta: reward - beta * loss,
        lambda loss, reward, beta: torch.sub(reward, loss, alpha=beta),
    ],
    "discounted_returns": [accumulate_backward, sum_forward],
    "reinforce_loss": [
        lambda log_probs, returns: -(log_probs * returns.detach()).sum() / returns.numel(),
        lambda log_probs, returns: (-log_probs * returns.data).mean(0).mean(),
    ],
    "update": [build_update(), update_step_by_step],
}
INCORRECT = {
    "cosine_similarity": {
        "not normalized": lambda a, b: (a * b).sum(-1),
        "norm of the whole batch": lambda a, b: (a * b).sum(-1) / a.norm() / b.norm(),
        "dimension 1": lambda a, b: F.cosine_similarity(a, b),
        "only a normalized": lambda a, b: (F.normalize(a, dim=-1) * b).sum(-1),
    },
    "hscl_loss": {
        "overflows": compute_printed_loss,
        "underflows": lambda *x: -compute_logits(*x).softmax(-1)[..., 0].log(),
        "texts swapped": lambda *x: -compute_logits(*x).log_softmax(-1)[..., 1],
        "times tau": lambda *x: -compute_logits(*x[:3], 1 / x[3]).log_softmax(-1)[..., 0],
        "averaged": lambda *x: -compute_logits(*x).log_softmax(-1)[..., 0].mean(),
    },
    "hscl_reward": {
        "sign": lambda loss, reward, beta: reward + beta * loss,
        "no beta": lambda loss, reward, beta: reward - loss,
        "no task reward": lambda loss, reward, beta: -beta * loss,
        "beta on both": lambda loss, reward, beta: beta * (reward - loss),
    },
    "discounted_returns": {
        "ignores dones": lambda r, dones, gamma: accumulate_backward(r, dones & False, gamma),
        "off by one": lambda *x: accumulate_backward(*x, shift=-1),
        "forward": lambda r, dones, gamma: accumulate_backward(
            r.flip(0), dones.flip(0), gamma
        ).flip(0),
        "1 - gamma": lambda r, dones, gamma: accumulate_backward(r, dones, 1 - gamma),
        "in place": accumulate_in_place,
    },
    "reinforce_loss": {
        "sum": lambda log_probs, returns: -(log_probs * returns.detach()).sum(),
        "not detached": lambda log_probs, returns: -(log_probs * returns).mean(),
        "sign": lambda log_probs, returns: (log_probs * returns.detach()).mean(),
        "probabilities": lambda log_probs, returns: -(log_probs.exp() * returns.detach()).mean(),
        "product of means": lambda log_probs, returns: -log_probs.mean() * returns.detach().mean(),
    },
    "update": {
        "sum": build_update(reduce=torch.sum),
        "no line 7": build_update(line_7=0),
        "line 7 maximized": build_update(line_7=-1),
        "no zero_grad": build_update(zero_grad=False),
        "off-policy": build_update(whole_buffer=True),
        "ignores truncation": build_update(truncation=False),
    },
}


def grade_exercise(name, solution, monkeypatch):
    """Run the exercise's test on `solution`, with every later exercise unwritten."""
    index = EXERCISES.index(name)
    with monkeypatch.context() as patch:
        for later_name in EXERCISES[index + 1 :]:
            patch.delattr(hsclrl, later_name)
        patch.setattr(hsclrl, name, solution)
        getattr(spec, f"test_exercise_{index + 1}_{name}")()


@pytest.mark.parametrize("name", EXERCISES)
def test_correct_solutions_pass(name, monkeypatch):
    for solution in [getattr(hsclrl, name), *CORRECT[name]]:
        grade_exercise(name, solution, monkeypatch)


@pytest.mark.parametrize(("name", "mistake"), [(x, y) for x in EXERCISES for y in INCORRECT[x]])
def test_incorrect_solution_fails(name, mistake, monkeypatch):
    with pytest.raises(AssertionError):
        grade_exercise(name, INCORRECT[name][mistake], monkeypatch)


@pytest.mark.slow
def test_demo_learns_with_other_solutions_that_pass(monkeypatch, capsys):
    for name, solutions in CORRECT.items():
        monkeypatch.setattr(hsclrl, name, solutions[0])
    monkeypatch.setattr(hsclrl.train, "__defaults__", (None, hsclrl.update))
    hsclrl.main()
    final_line = capsys.readouterr().out.replace("%", "").splitlines()[-1]
    hallucination_rate, recall, _ = map(int, final_line.split()[5::2])
    assert hallucination_rate < 5 and recall > 70


@pytest.mark.slow
def test_starter_fails_every_exercise_and_passes_with_our_bodies(tmp_path):
    def run_pytest():
        command = [sys.executable, "-Bm", "pytest"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    main([str(tmp_path)])
    assert "= 6 failed in" in run_pytest()
    source = (tmp_path / "hsclrl.py").read_text()
    for name in EXERCISES:
        solution = inspect.getsource(getattr(hsclrl, name))
        source = source.replace(build_starter(solution), solution)
    assert source == Path(hsclrl.__file__).read_text()
    (tmp_path / "hsclrl.py").write_text(source)
    assert "= 6 passed in" in run_pytest()


def test_existing_work_is_not_overwritten(tmp_path, get_error):
    (tmp_path / "hsclrl.py").write_text("mine")
    assert "hsclrl.py exists already" in get_error(main, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
