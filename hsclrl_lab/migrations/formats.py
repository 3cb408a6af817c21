"""The upgrade of each file of a run from an earlier format to the current one."""

from typing import Any

import torch
from torch import nn

from hsclrl_lab.migrations.mmhal_results import upgrade_sections
from hsclrl_lab.migrations.selector.settings import SelectorSettings

# Crafter's removed settings, each with the value at which it has no effect.
REMOVED_SETTINGS = {
    "format_1_encoders": False,
    "pull": 0.0,
    "plant_memory": False,
    "focus": 0.0,
    "blank_caption": False,
}
CRAFT_ACTION_COUNT = 10
LOSS_PROBE = [
    0.02237,
    0.91302,
    0.91302,
    3.03797,
]  # verifier.probe_loss() in every release up to format 6
# The prefixes of the Crafter agent's parameter names up to format 3, and since.
RENAMED_PARAMETERS = {
    "own_vectors": "caption_encoder.embeddings",
    "policy_head.": "policy_head.base_head.",
    "wants.": "policy_head.cue_head.",
    "wants_do.": "policy_head.target_head.",
    "wants_new.": "policy_head.novelty_head.",
}


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """A Crafter run keeps the experiment "crafter", which selects LegacySettings."""
    settings = {"dtype": "fp32"} | upgrade_settings(header)
    experiment = "mmhal-legacy" if "method" in settings else header["experiment"]
    return header | {"experiment": experiment, "settings": settings}


def upgrade_results(results: dict[str, Any]) -> dict[str, Any]:
    if "systems" in results or "sections" in results:
        aurocs = [f"{key} {x:.2f}" for key, x in results.get("auroc", {}).items() if x is not None]
        notes = [f"AUROC for hallucinated sentences: {', '.join(aurocs)}."] if aurocs else []
        return results | {"sections": upgrade_sections(results), "notes": notes}
    return results


def upgrade_settings(header: dict[str, Any]) -> dict[str, Any]:
    version = header["format"]
    is_crafter = header["experiment"] == "crafter"
    settings = dict(header["settings"])
    if version == 1:
        settings = {"replay": 0, "capacity": 256, "agent": "", "start": ""} | settings
    if version == 1 and is_crafter:
        preset = settings.get("preset")  # the only record of three ablations
        settings |= {"centring": preset != "no-centring", "f_reads_s": preset != "f-reads-v"}
        settings |= {"muon": preset != "no-muon", "plain": False, "format_1_encoders": True}
    if version <= 3 and not is_crafter:
        return upgrade_mmhal_settings(settings, version)
    if version <= 2:
        settings |= {"focus": 0.0, "imitation": 0.0, "success": 6.0, "policy_gain": 1.0}
        settings |= {"claim_cues": False, "plant_memory": False, "own_vectors": False}
        settings |= {"sight_bonus": settings["statement_bonus"], "repeat_bonus": 0.0}
    if version <= 4 and is_crafter:
        settings["blank_caption"] = not settings["caption"]
    if version <= 5 and is_crafter:
        settings |= {"routes": False, "egocentric": False, "weight_decay": 0.0}
        settings |= {"death_penalty": 0.0, "useless_events": True}
    removed = settings.pop("legacy", {})  # from format 4 on, those removed before it
    return (REMOVED_SETTINGS if is_crafter else SelectorSettings().to_dict()) | settings | removed


def upgrade_mmhal_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Such a run only reports and answers --ask, so it keeps the settings that still exist."""
    method = "adapters" if version == 1 or settings["adapter_rank"] else "hidden-states"
    keys = """preset seed steps decay tau rollout gamma beta agent start model tiles photos split
    bench_questions questions lr hscl reinforce data""".split()
    kept = {key: settings[key] for key in keys if key in settings}
    return SelectorSettings().to_dict() | kept | {"method": method}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["format"] <= 2:  # Crafter's bonus lacked its last three events
        for key in {"rates", "held"} & checkpoint.get("task", {}).keys():
            checkpoint["task"][key] = nn.functional.pad(checkpoint["task"][key], (0, 3))
    if checkpoint["format"] <= 3:
        checkpoint["initial_steps"] = 0  # not recorded
        if "optimizer" in checkpoint and "rates" in checkpoint["task"]:  # only Crafter resumes
            checkpoint["optimizer"] = name_optimizer_state(checkpoint)
        if "wants.1.weight" in checkpoint["agent"]:  # Crafter's actor-critic
            upgrade_actor_critic(checkpoint)
    if checkpoint["format"] <= 4 and "rates" in checkpoint.get("task", {}):
        add_craft_history(checkpoint)
    for key in {"agent", "optimizer"} & checkpoint.keys():
        checkpoint[key] = {rename_layer(name): value for name, value in checkpoint[key].items()}
    if "objects" in checkpoint.get("task", {}):  # MMHal, from format 4 on
        checkpoint["task"]["loss_probe"] = LOSS_PROBE
    if "updater" in checkpoint:
        checkpoint["updater"]["successes"] = {}  # no agent of these formats replays them
    return checkpoint


def add_craft_history(checkpoint: dict[str, Any]) -> None:
    """Crafter's stored states lack this field. No agent of those formats reads it."""
    updater = checkpoint.get("updater", {})
    states = [updater.get("history"), updater.get("steps")]
    for state, _, _, next_state, *_ in checkpoint.get("buffer", []):
        states += [state, next_state]
    for state in filter(None, states):
        shape = *state["truth"].shape[:-1], CRAFT_ACTION_COUNT
        state["craft_history"] = torch.zeros(shape, dtype=torch.bool)


def name_optimizer_state(checkpoint: dict[str, Any]) -> dict[str, dict]:
    """Up to format 3 the state is stored by position, so rebuild each optimizer's order."""
    weights = checkpoint["agent"]
    groups = checkpoint["optimizer"]["param_groups"]
    names = list(weights)
    if "wants.1.weight" in weights and groups[0]["params"]:  # Muon's matrices come first
        embeddings = ("language_model.embedding.weight", "language_model.layers.0.weight")
        matrices = [
            name
            for name in names
            if name.startswith(("visual_encoder.", "language_model.", "block."))
            and weights[name].dim() == 2
            and name not in embeddings
        ]
        names = matrices + [name for name in names if name not in matrices]
    return {names[index]: state for index, state in checkpoint["optimizer"]["state"].items()}


def upgrade_actor_critic(checkpoint: dict[str, Any]) -> None:
    for key in {"agent", "optimizer"} & checkpoint.keys():
        checkpoint[key] = {rename_parameter(name): x for name, x in checkpoint[key].items()}
    weights = checkpoint["agent"]
    if "policy_head.target_head.1.bias" not in weights:  # it was built only for --claim-cues
        for head, size in (("target_head", 19), ("novelty_head", 2)):
            weights[f"policy_head.{head}.1.weight"] = torch.zeros(size, len(weights["norm.bias"]))
            weights[f"policy_head.{head}.1.bias"] = torch.zeros(size)
    if checkpoint.get("recent"):  # self-imitation kept lists of transitions
        episode_lengths = torch.tensor(0)
        for *_, done in checkpoint["recent"]:
            episode_lengths = (episode_lengths + 1) * ~done
        checkpoint["updater"] = {
            "history": stack_transitions(checkpoint.pop("recent")),
            "steps": stack_transitions(checkpoint.pop("successes")),
            "episode_lengths": episode_lengths.tolist(),
        }


def rename_parameter(name: str) -> str:
    for old, new in RENAMED_PARAMETERS.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def rename_layer(name: str) -> str:
    """Two layers had other names up to format 6."""
    return name.replace(".phrases.", ".convolution.").replace(".cue_head.", ".action_feature_head.")


def stack_transitions(transitions: list[tuple]) -> dict[str, torch.Tensor]:
    steps = [state | {"action": action} for state, action, *_ in transitions]
    return torch.utils.data.default_collate(steps) if steps else {}


UPGRADES = {
    "settings.json": upgrade_header,
    "results.json": upgrade_results,
    "checkpoint.pt": upgrade_checkpoint,
}
