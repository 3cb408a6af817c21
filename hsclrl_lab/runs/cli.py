"""A command line built from a dataclass of settings. Bad input is reported in one line."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import Field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

import torch

from hsclrl_lab.files import UserError
from hsclrl_lab.hardware import DEVICES
from hsclrl_lab.runs import checkpoints, directory, formats
from hsclrl_lab.runs.settings import RunSettings, get_option


@contextmanager
def report_errors() -> Iterator[None]:
    """Exit with a one-line message, and no traceback, on an error that the user can correct."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)  # type: ignore[assignment]
            yield
    except (UserError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        with suppress(OSError):  # stderr may be closed
            print("Interrupted. The same command resumes from the checkpoint.", file=sys.stderr)
        sys.exit(130)


def build_number_parser(number_type: type, low: float, high: float) -> Callable[[str], Any]:
    """Return an argparse type. An integer may be written 5000000, 5_000_000 or 5e6."""

    def parse_number(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None
        if not low <= value <= high or number_type(value) != value:
            expected = "an integer" if number_type is int else "a number"
            raise argparse.ArgumentTypeError(f"{text} is not {expected} from {low:,} to {high:,}")
        return number_type(value)

    return parse_number


class RunRequest(NamedTuple):
    options: dict[str, Any]  # the settings on the command line, by key
    source_directory: Path | None  # the run of --evaluate or --from
    base: Any  # that run's settings, or None


class Parser(argparse.ArgumentParser):
    """Each setting of `settings_type` that has help becomes an option."""

    def __init__(self, description: str | None, settings_type: type[RunSettings]) -> None:
        presets = [f"  {name:20}{text}" for name, (text, _) in settings_type.PRESETS.items()]
        super().__init__(
            description=description,
            epilog="\n".join(["presets:", *presets]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            usage="%(prog)s [options]",
        )
        self.settings_type = settings_type
        settings = settings_type.get_fields()
        self.option_keys = [key for key, setting in settings.items() if get_option(setting).help]
        for key in settings_type.COMMON_KEYS:
            self.add_setting(self, key, settings[key])
        self.add_path("--out", "RUN", "run directory (default: in runs/, named after the settings)")
        self.add_path("--evaluate", "RUN", "evaluate a saved agent, without training")
        self.add_path("--from", "RUN", "start from its weights and settings", dest="start")
        self.add_path("--compare", "RUN", "compare finished runs, or their summaries", nargs="+")
        self.add_argument("--device", default="auto", choices=DEVICES, help="auto: CUDA if present")
        self.further_options = self.add_argument_group("further options")
        for key in self.option_keys:
            if key not in settings_type.COMMON_KEYS:
                self.add_setting(self.further_options, key, settings[key])

    def add_setting(self, group: Any, key: str, setting: Field) -> None:
        text, low, high, _ = get_option(setting)
        kwargs: dict[str, Any] = {"help": f"{text} (default: {setting.default!r})"}
        if setting.type is bool:
            kwargs["action"] = argparse.BooleanOptionalAction
        elif setting.type in (int, float):
            kwargs |= {
                "type": build_number_parser(type(setting.default), low, high),
                "metavar": "N",
            }
        elif key == "preset":
            kwargs |= {"choices": self.settings_type.PRESETS, "metavar": "NAME", "action": "append"}
        else:
            kwargs["choices"] = get_args(setting.type) or None
        group.add_argument(format_flag(key), **kwargs)

    def add_path(self, flag: str, metavar: str, text: str, **kwargs: Any) -> None:
        self.add_argument(flag, type=Path, metavar=metavar, help=text, **kwargs)

    def add_count(self, flag: str, low: int, default: int, text: str) -> None:
        self.further_options.add_argument(
            flag,
            type=build_number_parser(int, low, 64),
            default=default,
            metavar="N",
            help=f"{text} (default on this machine: {default})",
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read_request(self, args: argparse.Namespace, *evaluation_keys: str) -> RunRequest:
        """`evaluation_keys` are the settings that --evaluate may change."""
        values = {key: getattr(args, key) for key in self.option_keys}
        options = {key: value for key, value in values.items() if value is not None}
        if "preset" in options:
            options["preset"] = self.settings_type.join_presets(options["preset"])
        if args.evaluate and (args.start or options.keys() - set(evaluation_keys)):
            flags = ", ".join(map(format_flag, evaluation_keys))
            raise UserError(f"--evaluate takes no setting but {flags}")
        source_directory = args.evaluate or args.start
        if not source_directory:
            return RunRequest(options, None, None)
        base = directory.read_settings(source_directory, self.settings_type)
        if args.start:
            base = base.get_inherited()
        options["start" if args.start else "agent"] = checkpoints.hash_checkpoint(source_directory)
        return RunRequest(options, source_directory, base)


def find_settings_type(argv: Sequence[str] | None, default_type: type, **experiments: str) -> Any:
    """Return the type of the stored run that `argv` names, or else of its --preset.

    `experiments` gives the experiment of each preset that is not of `default_type`.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", nargs="?", action="append", default=[])
    for flag in ("--evaluate", "--from", "--out"):
        parser.add_argument(flag, nargs="?", type=Path)
    args = vars(parser.parse_known_args(argv)[0])
    for name in ("evaluate", "from", "out"):
        if args[name] and (args[name] / "settings.json").exists():
            settings: RunSettings = directory.read_settings(args[name], default_type)
            return type(settings.get_inherited() if name == "from" else settings)
    for preset in experiments.keys() & args["preset"]:
        return formats.get_settings_type(experiments[preset])
    return default_type


def format_flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
