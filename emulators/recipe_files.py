"""Reads a recipe from a name with options or from a TOML file, and writes one as TOML."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, get_args

import tomli_w

from emulators.affine import DynamicAffine
from emulators.arithmetic import EXACT, Arithmetic, Fidelity
from emulators.blocks import BlockFloat, Microscaled, Nvfp4
from emulators.codebook import Codebook
from emulators.floats import FloatFormat, FloatRounder, Overflow
from emulators.notation import BUILT_IN_NAMES, parse_rounder, spell_rounder, with_cast_options, with_element_options
from emulators.options import Options, RecipeError, look_up, parse_options, parse_toml, plain, quoted, unknown
from emulators.recipes import NAMED_RECIPES, NOT_CHECKED, ROLES, Recipe, Rule
from emulators.rounder import Role, Rounder
from emulators.scaled import DynamicScaledFloat
from emulators.two_term import TwoTerm

VERSION = 1
MAX_FILE_BYTES = 4 * 2**20

# Further named recipes, such as those that a runtime's quantizer builds. Each reads its own options.
Builders = Mapping[str, Callable[[Options], Recipe]]

_ARITHMETIC_KEYS = ("fidelity", "accumulator", "chunk")


def load_recipe(source: str | os.PathLike[str], builders: Builders | None = None) -> Recipe:
    """A name, `name:key=value,key=value`, or the path of a TOML file. Raises RecipeError."""
    if isinstance(source, str):
        is_named = look_up(source.partition(":")[0], {**NAMED_RECIPES, **(builders or {})}) is not None
        if is_named or not (source.lower().endswith(".toml") or os.path.exists(source)):
            return _named_recipe(source, builders or {}, f"Recipe {quoted(source)}")
    path = Path(source)
    where = f"Recipe file {str(path)!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise RecipeError(f"{where} is over {MAX_FILE_BYTES >> 20} MiB. Check the path, or use name patterns.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise RecipeError(f"{where} cannot be read: {error.strerror}. Give the path of a TOML file.") from None
    except UnicodeDecodeError:
        raise RecipeError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    return _from_toml(text, path.stem, builders or {}, where)


def recipe_to_toml(recipe: Recipe) -> str:
    """The text of a file that `load_recipe` reads as the same recipe."""
    formats: dict[str, FloatFormat] = {}
    rules = [_rule_table(rule, formats) for rule in recipe.own_rules]
    document = {
        "version": VERSION,
        "name": recipe.name,
        "description": recipe.description,
        "base": recipe.base,
        "formats": {name: {k: v for k, v in asdict(format).items() if k != "name"} for name, format in formats.items()},
    }
    head = tomli_w.dumps({key: value for key, value in document.items() if value})
    # Left to itself the writer puts short rules inline, where a user cannot add a [[rules]] table after them.
    return "\n".join([head, *(f"[[rules]]\n{tomli_w.dumps(rule)}" for rule in rules)])


def _named_recipe(text: str, builders: Builders, where: str) -> Recipe:
    name, options = parse_options(text, where)
    if build := look_up(name, builders):
        recipe = build(options)
    elif found := look_up(name, NAMED_RECIPES):
        recipe = with_options(found, options)
        recipe = replace(recipe, rules=(*kept_rules(options), *_regrouped(recipe.rules, options)))
    else:
        raise options.error(f"{unknown('recipe', name, [*NAMED_RECIPES, *builders])} A file's name ends in .toml.")
    options.finish()
    name = next(known for known in (*builders, *NAMED_RECIPES) if plain(known) == plain(name))
    name = f"{name}:{text.partition(':')[2].strip()}".removesuffix(":")
    return replace(recipe, name=name, base=name, base_rules=len(recipe.rules))


def kept_rules(options: Options) -> tuple[Rule, ...]:
    return tuple(Rule(dict.fromkeys(ROLES), pattern, arithmetic=EXACT) for pattern in options.texts("keep"))


def _regrouped(rules: tuple[Rule, ...], options: Options) -> tuple[Rule, ...]:
    """`group_size` is for the weights, or for a cache where that is all that is rounded."""
    if not options.has("group_size"):
        return rules
    first, size = rules[0], options.whole("group_size", 0, 2, 2**20)
    role: Role = "weight" if "weight" in first.rounders else "input"
    if not isinstance(rounder := first.rounders.get(role), DynamicAffine | DynamicScaledFloat | Codebook):
        raise options.error("this format has no scales to group. Leave group_size out.")
    return replace(first, rounders={**first.rounders, role: replace(rounder, axis=-1, block_size=size)}), *rules[1:]


def with_options(recipe: Recipe, options: Options) -> Recipe:
    """Formats and arithmetic go into the first rule. The options of a cast reach every float of the recipe."""
    first, *rest = recipe.rules
    first = replace(
        first,
        rounders={**first.rounders, **_read_rounders(options, {})},
        arithmetic=_read_arithmetic(options, {}, first.arithmetic),
    )
    rules = tuple(
        replace(rule, rounders={role: _recast(rounder, options) for role, rounder in rule.rounders.items()})
        for rule in (first, *rest)
    )
    return recipe if rules == recipe.rules else replace(recipe, rules=rules, notice=NOT_CHECKED)


def _recast(rounder: Rounder | None, options: Options) -> Rounder | None:
    match rounder:
        case FloatRounder():
            return with_cast_options(rounder, options)
        case DynamicScaledFloat():
            return replace(rounder, rounder=with_cast_options(rounder.rounder, options))
        case Microscaled():
            return replace(rounder, element=with_element_options(rounder.element, options))
        case TwoTerm():
            return TwoTerm(with_cast_options(rounder.high, options))
    return rounder


def _from_toml(text: str, default_name: str, builders: Builders, where: str) -> Recipe:
    document = parse_toml(text, where, VERSION, "A recipe needs only lists of names.")
    name, description, base_name = document.text("name"), document.text("description"), document.text("base")
    format_tables, rule_tables = document.value("formats", {}), document.value("rules", [])
    document.finish()
    if not isinstance(format_tables, dict):
        raise document.error("formats must hold tables. Start each with [formats.NAME].")
    if not isinstance(rule_tables, list):
        raise document.error("rules must be a list of tables. Start each with [[rules]], in double brackets.")
    if not rule_tables and not base_name:
        raise document.error('it has no rules. Add a base such as base = "fp16", or a [[rules]] table.')

    Options(f"{where}, formats", format_tables.items())  # refuses names that differ only in letter case
    formats = {
        key: _read_format(key, _table(table, f"{where}, format {key!r}")) for key, table in format_tables.items()
    }
    rules = tuple(_read_rule(_table(table, f"{where}, rule {n}"), formats) for n, table in enumerate(rule_tables, 1))
    base = _named_recipe(base_name, builders, f"{where}, base") if base_name else Recipe("", ())
    notice = base.notice or (NOT_CHECKED if any(map(_models_a_device, rules)) else "")
    return Recipe(name or default_name, rules + base.rules, description, notice, base.name, len(base.rules))


def _models_a_device(rule: Rule) -> bool:
    has_arithmetic = rule.arithmetic is not None and not rule.arithmetic.is_exact
    return has_arithmetic or any(isinstance(rounder, BlockFloat | Nvfp4) for rounder in rule.rounders.values())


def _table(value: object, where: str) -> Options:
    if not isinstance(value, dict):
        raise RecipeError(f"{where} is {quoted(value)}. It must be a table of keys and values.")
    return Options(where, value.items())


def _read_format(name: str, table: Options) -> FloatFormat:
    if not re.fullmatch(r"[\w.-]+", name) or plain(name) in map(plain, BUILT_IN_NAMES):
        raise table.error("give it a name of letters, digits, - and _ that no built-in format has.")
    missing = [key for key in ("mantissa_bits", "min_exponent", "largest") if not table.has(key)]
    overflow: Overflow = table.choice("overflow", get_args(Overflow), "inf")
    negative_zero = table.flag("negative_zero", True)
    table.finish()
    if missing:
        raise table.error(f"add {', '.join(missing)}.")
    mantissa_bits, min_exponent = table.whole("mantissa_bits", 0, 1, 23), table.whole("min_exponent", 0, -126, 127)
    largest = table.number("largest", 0)
    try:
        return FloatFormat(name, mantissa_bits, min_exponent, largest, overflow, negative_zero)
    except ValueError as error:
        raise table.error(f"{error}.") from None


def _read_rule(table: Options, formats: Mapping[str, FloatFormat]) -> Rule:
    name, units = table.text("name", "*"), frozenset(table.texts("units"))
    ops = tuple(op.strip() for text in table.texts("ops") for op in text.split(","))
    rounders = _read_rounders(table, formats)
    arithmetic = _read_arithmetic(table, formats, None)
    if table.has("all") and _read_rounder(table, "all", formats) is None:
        arithmetic = arithmetic or EXACT  # a unit kept in FP32 is also summed in FP32
    table.finish()
    if not rounders and not arithmetic:
        raise table.error('it sets nothing. Add a format, such as all = "fp32" or weight = "bf16".')
    if not name:
        raise table.error('name is empty. Give a pattern such as "encoder.*", or leave the key out.')
    return Rule(rounders, name, ops, arithmetic, units)


def _read_rounder(table: Options, key: str, formats: Mapping[str, FloatFormat]) -> Rounder | None:
    return parse_rounder(table.text(key), formats, f"{table.where}, {key}")


def _read_rounders(table: Options, formats: Mapping[str, FloatFormat]) -> dict[Role, Rounder | None]:
    rounders = dict.fromkeys(ROLES, _read_rounder(table, "all", formats)) if table.has("all") else {}
    return rounders | {role: _read_rounder(table, role, formats) for role in ROLES if table.has(role)}


def _read_arithmetic(table: Options, formats: Mapping[str, FloatFormat], start: Arithmetic | None) -> Arithmetic | None:
    if not [key for key in _ARITHMETIC_KEYS if table.has(key)]:
        return start
    start = start or EXACT
    fidelity: Fidelity | Literal["exact"]
    fidelity = table.choice("fidelity", (*get_args(Fidelity), "exact"), start.fidelity or "exact")
    accumulator = _read_rounder(table, "accumulator", formats) if table.has("accumulator") else start.accumulator
    if not isinstance(accumulator, FloatRounder | None):
        raise table.error(f'an accumulator cannot be {accumulator.label}. Use a plain float, such as "bf16".')
    if table.has("chunk") and accumulator is None:
        raise table.error("chunk says how often an accumulator is rounded. Add accumulator, or leave chunk out.")
    chunk = table.whole("chunk", start.chunk, 1, 2**20)
    return Arithmetic(None if fidelity == "exact" else fidelity, accumulator, chunk)


def _rule_table(rule: Rule, formats: dict[str, FloatFormat]) -> dict[str, object]:
    table: dict[str, object] = {} if rule.name == "*" else {"name": rule.name}
    table |= {key: names for key, names in (("units", sorted(rule.units)), ("ops", list(rule.ops))) if names}
    spelt = {role: spell_rounder(rounder, formats) for role, rounder in rule.rounders.items()}
    same = set(spelt.values()).pop() if len(spelt) == len(ROLES) and len(set(spelt.values())) == 1 else None
    if same == "fp32" and rule.arithmetic == EXACT:
        return table | {"all": same}
    table.update([("all", same)] if same and same != "fp32" else spelt.items())
    if arithmetic := rule.arithmetic:
        if arithmetic.saturate_pairs:
            raise RecipeError("A recipe file cannot hold saturate_pairs, which acts on integer codes. Leave it out.")
        table["fidelity"] = arithmetic.fidelity or "exact"
        if arithmetic.accumulator:
            table |= {"accumulator": spell_rounder(arithmetic.accumulator, formats), "chunk": arithmetic.chunk}
    return table
