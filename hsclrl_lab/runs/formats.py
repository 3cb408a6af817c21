"""The format version of a run's files, and the one way into hsclrl_lab.migrations."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hsclrl_lab.files import UserError, report_malformed

FORMAT = 7  # of settings.json, checkpoint.pt and results.json
# By the "experiment" in a run's header. A module is imported only for a run that needs it.
SETTINGS_TYPES = {
    "crafter-pixels": "hsclrl_lab.game.settings:Settings",
    "crafter-caption": "hsclrl_lab.game.caption.settings:CaptionSettings",
    "mmhal-lora": "hsclrl_lab.mmhal.settings:Settings",
    "mmhal": "hsclrl_lab.migrations.selector.settings:SelectorSettings",
    "crafter": "hsclrl_lab.migrations.crafter:LegacySettings",
    "mmhal-legacy": "hsclrl_lab.migrations.mmhal:LegacySettings",
}


def get_settings_type(experiment: str) -> Any:
    return resolve_name(SETTINGS_TYPES[experiment])


def upgrade_contents(contents: Any, path: Path, name: str = "") -> dict[str, Any]:
    """Return `contents` of the file `path` in the current format. `name` is its name in a run."""
    if not isinstance(contents, dict) or contents.get("format") not in range(1, FORMAT + 1):
        raise UserError(f"{path} is in none of the formats that this hsclrl reads, 1 to {FORMAT}")
    if contents["format"] == FORMAT:
        return contents
    with report_malformed(path):
        return resolve_name("hsclrl_lab.migrations.formats:UPGRADES")[name or path.name](contents)
