"""The settings of a run: `[tool.torchsan]` in the nearest `pyproject.toml`, overridden by flags."""

from __future__ import annotations

import dataclasses
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchsan.findings import catalogue

Level = Literal["full", "watch"]
LEVELS = ("full", "watch")
TARGETS = ("cuda",)


class SettingsError(ValueError):
    """A setting is unknown, or has a value that it cannot take."""


@dataclass(frozen=True)
class Settings:
    level: Level = "full"
    report: tuple[str, ...] = ()
    fix: bool = False
    repro: str | None = None
    target: str | None = None
    shadow: bool = False
    keep_going: bool = False
    full_from: int | None = None
    ignore: tuple[str, ...] = ()
    pdb: bool = False
    rescue: str | None = None
    opening_ops: int = 3_000
    hang_timeout: float = 60
    strict: bool = False
    probe: bool = False

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        """A copy with `changes`, each checked. Names take `-` or `_`; None changes nothing."""
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(
            self, **{name.replace("-", "_"): _checked(name, value) for name, value in given.items()}
        )


def _checked(name: str, value: Any) -> Any:
    def require(holds: bool, wanted: str) -> None:
        if not holds:
            raise SettingsError(f"`{name}` must be {wanted}, not {value!r}")

    match name.replace("_", "-"):
        case "level":
            require(value in LEVELS, " or ".join(map(repr, LEVELS)))
        case "target":
            require(value in TARGETS, " or ".join(map(repr, TARGETS)))
        case "fix" | "shadow" | "keep-going" | "pdb" | "strict" | "probe":
            require(isinstance(value, bool), "true or false")
        case "full-from" | "opening-ops":
            require(type(value) is int and value >= 0, "a whole number from 0 up")
        case "hang-timeout":
            require(type(value) in (int, float) and value > 0, "a number of seconds above 0")
        case "repro" | "rescue":
            require(isinstance(value, str) and value != "", "the name of a folder")
        case "report" | "ignore":
            items = [value] if isinstance(value, str) else value
            is_list = isinstance(items, list | tuple)
            require(is_list and all(isinstance(item, str) for item in items), "a list of strings")
            return known_codes(*items) if name == "ignore" else tuple(items)
        case _:
            names = ", ".join(each.name.replace("_", "-") for each in dataclasses.fields(Settings))
            raise SettingsError(f"`{name}` is not a setting; the settings are {names}")
    return value


def known_codes(*names: str) -> tuple[str, ...]:
    """The codes among `names`, with each family's name replaced by its codes."""
    try:
        return tuple(code for name in names for code in catalogue.named_by(name))
    except ValueError as error:
        raise SettingsError(str(error)) from None


def load(start: Path) -> Settings:
    """The settings in the nearest `pyproject.toml` at or above the folder `start`."""
    for folder in (start, *start.parents):
        if (file := folder / "pyproject.toml").is_file():
            return _read(file)
    return Settings()


def _read(file: Path) -> Settings:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except UnicodeDecodeError:
        raise SettingsError(f"cannot read {file}: it is not saved as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"cannot read {file}: {error}") from None
    table = tools.get("torchsan", {}) if isinstance(tools, dict) else {}
    try:
        if not isinstance(table, dict):
            raise SettingsError("it must be a table")
        return Settings().updated(table)
    except SettingsError as error:
        raise SettingsError(f"[tool.torchsan] in {file}: {error}") from None


def for_trial(settings: Settings, **changes: Any) -> Settings:
    """For running a part of the program again: every op is seen, and nothing is repaired or saved."""
    return dataclasses.replace(settings, level="full", fix=False, rescue=None, **changes)
