"""Reads a suite: models by recipes, each pair with its own goals."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from emulators.options import Options, parse_toml, quoted
from tracer.commands.checking.checker import Check
from tracer.commands.keywords import FORMS, backend_options, options_of
from tracer.commands.resolving import Keywords
from tracer.core.errors import InputError, as_input_errors
from tracer.core.files import StrPath, is_hub_name, require_file
from tracer.core.options import Option
from tracer.core.recipes import read_recipe
from tracer.data.sources import is_text
from tracer.metrics.goals import Goal, parse_goals, require_means

VERSION = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_CHECKS = 10_000


@dataclass(frozen=True)
class SuiteModel:
    name: str
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class Suite:
    models: tuple[SuiteModel, ...]
    strict: bool


def is_suite(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".toml"


def read_suite(path: StrPath, common: Keywords | None = None) -> Suite:
    """All that can be known without running a model is checked here, before the first one runs."""
    file, where = require_file(path, "suite"), f"Suite {os.fspath(path)!r}"
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{where} is over {MAX_FILE_BYTES >> 20} MiB. Check the path, or split it.")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    with as_input_errors():
        table = parse_toml(text, where, VERSION, "A suite needs only [[models]] and their checks.")
        return _Reader(file.parent, common or {}).suite(table)


@dataclass(frozen=True)
class _Reader:
    folder: Path  # paths in a suite start from its own folder
    common: Keywords  # what the command line gives every check

    def suite(self, table: Options) -> Suite:
        goals, strict, shared = _goals(table), table.flag("strict"), self._checks(table, "[[checks]]")
        tables = _tables(table, "models", "[[models]]", "model")
        table.finish()
        if not tables:
            raise table.error("it has no model. Add a [[models]] table with model, data and recipes.")
        if len(tables) * max(1, len(shared)) > MAX_CHECKS:
            raise table.error(f"it has more than {MAX_CHECKS:,} checks. Split it.")
        models = tuple(self._model(one, goals, shared) for one in tables)
        _refuse_twins([model.name for model in models], table, "models")
        return Suite(models, strict)

    def _model(self, table: Options, goals: tuple[Goal, ...], shared: list[Check]) -> SuiteModel:
        paths = {"model": self._path(table, "model"), "data": self._path(table, "data"), **self._options(table, False)}
        name, own_goals, limit = table.text("name").strip() or table.text("model"), _goals(table), _known_limit(table)
        own = self._checks(table, "[[models.checks]]")
        table.finish()
        if missing := [key for key in ("model", "data") if paths[key] is None]:
            raise table.error(f'add {" and ".join(missing)}, as in {missing[0]} = "path".')
        # The nearest goals hold: the check's own, its model's, those of the suite's check of that name, the suite's.
        by_name = {check.name: replace(check, goals=own_goals or check.goals) for check in shared}
        for check in own:
            by_name[check.name] = replace(check, goals=check.goals or by_name.get(check.name, check).goals)
        checks = tuple(
            replace(check, goals=check.goals or own_goals or goals, known_limit=check.known_limit or limit)
            for check in by_name.values()
        )
        if not checks:
            raise table.error('it has nothing to check. Add recipes = ["int8"], or a [[models.checks]] table.')
        try:
            asked = (goal for check in checks for goal in check.goals)
            require_means(asked, has_labels="labels" in paths or is_text(paths["data"]), has_metric="metric" in paths)
        except InputError as error:
            raise table.error(str(error).replace("--", "")) from None
        common = {*paths, *self.common}
        return SuiteModel(
            name, tuple(replace(one, keywords={**paths, **one.keywords}, shared=common) for one in checks)
        )

    def _options(self, table: Options, is_check: bool) -> dict[str, Any]:
        """A check says where its target runs. Its model says all else."""
        own = {*backend_options(), "strict_fp16"}
        known = {key: one for key, one in options_of("check").items() if key not in FORMS and (key in own) == is_check}
        return {key: self._value(table, key, option) for key, option in known.items() if table.has(key)}

    def _value(self, table: Options, key: str, option: Option) -> object:
        if key == "labels":
            return self._labels(table)
        if option.is_path or key == "processor":
            return list(map(self._beside, table.texts(key))) if option.type is list else self._path(table, key)
        if option.type in (int, float):
            return table.whole(key, 0, 1, 10**9) if option.type is int else table.number(key, 0)
        readers: dict[type, Any] = {bool: table.flag, list: table.texts, dict: partial(_entries, table)}
        return readers[option.type](key) if option.type in readers else table.text(key) or None

    def _checks(self, table: Options, header: str) -> list[Check]:
        checks = [self._recipe_check(text, table) for text in table.texts("recipes")]
        for entry in _tables(table, "checks", header, "check"):
            recipe, target, name = entry.text("recipe"), self._path(entry, "target"), entry.text("name")
            goals, limit = _goals(entry), _known_limit(entry)
            own = self._options(entry, True)
            entry.finish()
            if not recipe and not target:
                raise entry.error('add recipe = "int8" or target = "PATH".')
            check = self._recipe_check(recipe, entry) if recipe else Check(name="", keywords=self.common)
            name = name or entry.text("target") or check.name
            checks.append(
                Check(name=name, keywords={**check.keywords, **own, "target": target}, goals=goals, known_limit=limit)
            )
        _refuse_twins([check.name for check in checks], table, "checks")
        return checks

    def _recipe_check(self, text: str, table: Options) -> Check:
        source = self._beside(text) if text.strip().lower().endswith(".toml") else text
        try:
            return Check(name=read_recipe(source).name, keywords={**self.common, "recipe": source})
        except InputError as error:
            raise table.error(str(error)) from None

    def _labels(self, table: Options) -> Any:
        """A path, or a table of them by output."""
        if not isinstance(by_output := table.value("labels", None), dict):
            return self._path(table, "labels")
        return [f"{output}:{self._beside(str(path))}" for output, path in by_output.items()]

    def _path(self, table: Options, key: str) -> str | None:
        if table.has(key) and (not table.text(key).strip() or not table.text(key).isprintable()):
            raise table.error(f"{key} is {quoted(table.text(key))}. Give a path, with / between its parts.")
        return self._beside(table.text(key)) if table.has(key) else None

    def _beside(self, text: str) -> str:
        return text if is_hub_name(text) else str(self.folder / os.path.expanduser(text.strip()))


def _tables(table: Options, key: str, header: str, noun: str) -> list[Options]:
    entries = table.value(key, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise table.error(f"{key} must be a list of tables. Start each with {header}, in double brackets.")
    return [Options(f"{table.where}, {noun} {place}", entry.items()) for place, entry in enumerate(entries, 1)]


def _goals(table: Options) -> tuple[Goal, ...]:
    try:
        return parse_goals(table.texts("goals"))
    except InputError as error:
        raise table.error(str(error)) from None


def _entries(table: Options, name: str) -> dict[str, str]:
    pairs = [text.partition("=") for text in table.texts(name)]
    if not all(sign for _, sign, _ in pairs):
        raise table.error(f'write {name} as a list such as ["key=value"].')
    return {key: value for key, _, value in pairs}


def _known_limit(table: Options) -> str | None:
    if not table.has("xfail"):
        return None
    reason = table.value("xfail")
    if not isinstance(reason, str) or reason.strip().lower() in ("", "true", "false", "yes", "no"):
        raise table.error('xfail must give the reason, as in xfail = "4 bits are too few here". Else leave it out.')
    return reason.strip()


def _refuse_twins(names: list[str], table: Options, what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise table.error(f"two {what} are called {quoted(name)}. Give one of them a name of its own.")
        seen.add(name)
