"""Layers recipes, flags and bindings into a `Run`, and records every setting in force."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.base.secrets.redaction import redact_settings, remember
from jaxrl4llm.base.spec import path_settings
from jaxrl4llm.checkpoint.run_folder import RunFolder
from jaxrl4llm.config.counterparts import refuse_peers_name
from jaxrl4llm.config.flags import FLAGS
from jaxrl4llm.config.imports import import_line
from jaxrl4llm.config.keywords import checked_flags, require_plain
from jaxrl4llm.config.kl import bind_kl, check_kl_applies
from jaxrl4llm.config.missing_secrets import require_secrets
from jaxrl4llm.config.objects import (
    MAY_BE_OBJECTS,
    RATE,
    SETTINGS,
    GivenSchedule,
    check_objects_given,
    check_same_form,
    check_takes_schedule,
    describe_optimizer,
    drop_recipes_decay,
    has_schedule,
    name_models,
    placeholder,
    take_optimizer,
    with_models,
)
from jaxrl4llm.config.reader import Binding, Reader, without_gin_trace
from jaxrl4llm.config.recipes import DEFAULTS, find_recipe, is_shipped, shipped
from jaxrl4llm.config.registry import RECORDS, USER_MODULES, gin_name
from jaxrl4llm.runtime.http_client import check_url, is_url
from jaxrl4llm.training.settings import FROM_PYTHON, Recorded, Run

# What gin is given in place of a Python object, so that it builds a multi-turn run.
_STAND_INS = {"env": "question", "tools": ["python"]}
# The stages and optimisers whose flags also serve others of their kind.
_WITH_ALTERNATIVES = ("ppo_clip", "adamw")
# Adapters begin at 0 and have few weights, so at the rate of a whole model they barely move.
_LORA_RATE_FACTOR = 10
# Defaults that have changed, with the value for a run that did not record its own.
_EARLIER_DEFAULTS = {
    "Critics.head_rate": "None",
    "Palette.length": "8",
    "Palette.min_wins": "0.0",
    "Palette.share": "1.0",
    "Palette.warm_up": "10",
    "Schedule.warm_up": "0",
    "attention_credit.signs": "'positive'",
    "attention_scores.farthest": "50",
    "importance_weights.clip": "None",
    "mask_by_agreement.agreed": "0.2",
}


def build_run(
    recipes: Sequence[str], flags: Mapping[str, Any], bindings: Sequence[str] = ()
) -> tuple[Run, Recorded]:
    """Builds a run's settings, and the record of them that its folder keeps.

    Later recipes override earlier ones, flags override those, and `bindings` come last.
    """
    given, models = name_models(checked_flags(flags))
    require(recipes, "no recipe is given; start with one, such as grpo.")
    for recipe in recipes:
        if "=" in recipe and not os.path.exists(recipe):  # As on verl's command line.
            refuse_peers_name(recipe.partition("=")[0])
    recipes, given = _expand_run_folder(recipes, given)
    remember([bindings, *map(given.get, ("reward", "env", "tools", "agent"))])
    keywords = list(given)
    executor, optimizer = given.pop("executor", None), given.pop("optimizer", None)
    objects = {k: v for k, v in given.items() if k in MAY_BE_OBJECTS and not _is_text(k, v)}
    gin.clear_config()
    try:
        written = given | {name: _STAND_INS.get(name) for name in objects}
        reader = _read(recipes, written, bindings)
        if optimizer is not None:
            check_same_form(reader, optimizer)
        check_objects_given(reader, keywords)
        built = None if optimizer is None else take_optimizer(reader, optimizer, given)
        if isinstance(given.get("lr"), GivenSchedule) or (built and has_schedule(built)):
            drop_recipes_decay(reader)
        run = _construct()
        if is_url(run.judge):
            check_url(run.judge or "", "the judge")
        text = gin.operative_config_str(max_line_length=100)
    finally:
        gin.clear_config()
    statements = list(config_parser.ConfigParser(text, _AsWritten()))
    require(
        run.updates.lora_rank or "lora_alpha" not in given,
        "--lora-alpha is for LoRA; add --lora-rank 16, or leave it out.",
    )
    if "kl" in given:
        check_kl_applies(run.algorithm)
    _check_all_used(reader, statements)
    described = {k: getattr(v, "__name__", type(v).__name__) for k, v in objects.items()}
    kept = dict(objects)
    if built:
        run = dataclasses.replace(run, updates=dataclasses.replace(run.updates, optimizer=built))
        described["optimizer"], kept["optimizer"] = describe_optimizer(optimizer, built), optimizer
    recorded = _record(Path(recipes[-1]).stem, reader, statements, kept, described)
    if "eval_data" in objects:
        objects["evaluation"] = dataclasses.replace(run.evaluation, data=objects.pop("eval_data"))
    if executor is not None:
        objects["workers"] = dataclasses.replace(run.workers, executor=executor)
    return dataclasses.replace(with_models(run, models), **objects), recorded


def _expand_run_folder(
    recipes: Sequence[str], flags: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Replaces a run folder that is given as the first recipe by its `config.gin` and `--out`."""
    first, *later = recipes
    if first in shipped() or first.endswith(".gin") or not (folder := RunFolder(first)).exists:
        return list(recipes), flags
    require(
        RunFolder(flags.get("out", first)).path == folder.path,
        f"{first} is a run, which goes on in its own folder; leave out --out. To repeat it "
        f"elsewhere, give {folder.config} as the recipe.",
    )
    return [str(folder.config), *later], flags | {"out": first}


def _is_text(flag: str, value: Any) -> bool:
    """Whether gin can write a flag's value. It can a list of rewards or tools, but not of rows."""
    if type(value) is dict:
        return all(_is_text(flag, inner) for inner in value.values())
    if flag in ("reward", "tools") and isinstance(value, list | tuple):
        return all(isinstance(inner, int | float) or _is_text(flag, inner) for inner in value)
    return isinstance(value, str)


def _read(recipes: Sequence[str], flags: Mapping[str, Any], bindings: Sequence[str]) -> Reader:
    """Binds the defaults, the recipes, the flags and the bindings in gin, in that order."""
    reader = Reader()
    for path in (DEFAULTS, *map(find_recipe, recipes)):
        reader.read_file(path)
    for name, value in flags.items():
        require_plain(name, value)
        if name == "kl":  # Which binding it stands for is known only once all else is read.
            continue
        for binding in (FLAGS[name].binding, *FLAGS[name].others):
            selector, _, setting = binding.partition(".")
            reader.bind("", selector, setting, value, "--" + name.replace("_", "-"))
    for binding in bindings:
        try:
            reader.read(binding.strip(), f"-b {binding!r}")
        except UsageError:
            _refuse_peers_binding(binding.partition("=")[0].strip())
            raise
    reader.check_macros()
    if "kl" in flags:
        bind_kl(reader, flags["kl"])
    if isinstance(flags.get("lr"), GivenSchedule):
        check_takes_schedule(reader)
    if not any(bound.name == RATE and not bound.setting for bound in reader.bindings):
        gin.bind_parameter(f"%{RATE}", _default_rate())
    _keep_earlier_defaults(reader)
    require_secrets(reader.values)
    _make_paths_absolute()
    return reader


def _refuse_peers_binding(name: str) -> None:
    if name != RATE:  # TRL's name for the rate is also that of our macro.
        refuse_peers_name(name)


def _resumed_settings() -> Mapping[str, str]:
    """Returns the settings of the run that is being resumed, or none for a new run."""
    out = gin.get_bindings("jaxrl4llm.Run", resolve_references=False).get("out")
    if isinstance(out, str) and (folder := RunFolder(out)).exists and folder.saved_steps():
        return dict(folder.read_manifest().get("settings", {}))
    return {}


def _keep_earlier_defaults(reader: Reader) -> None:
    """Gives a resumed run its own value of each changed default that the user has not set."""
    if settings := _resumed_settings():
        users = (bound for bound in reader.bindings if not (bound.file and is_shipped(bound.file)))
        chosen = {f"{bound.name}.{bound.setting}" for bound in users}
        for name in _EARLIER_DEFAULTS.keys() - chosen:
            selector, _, setting = name.partition(".")
            value = gin.config.parse_value(settings.get(name, _EARLIER_DEFAULTS[name]))
            gin.bind_parameter(("", gin_name(selector), setting), value)


def _default_rate() -> Any:
    """Returns a resumed run's learning rate, or else the shipped recipe's, raised for LoRA."""
    with suppress(KeyError, ValueError):  # The run is new, or its optimiser had its own rate.
        return float(_resumed_settings()[RATE])
    rate = gin.query_parameter(f"%{RATE}")
    uses_lora = gin.get_bindings("jaxrl4llm.Updates", resolve_references=False).get("lora_rank")
    return float(f"{_LORA_RATE_FACTOR * rate:.6g}") if uses_lora else rate


def _make_paths_absolute() -> None:
    """Rebinds each setting that is marked as a path, so that it holds from any folder."""
    for name, record in RECORDS.items():
        marks = path_settings(record)
        bound = gin.get_bindings(f"jaxrl4llm.{name}", resolve_references=False) if marks else {}
        for setting, mark in marks.items():
            if bound.get(setting) is not None:
                absolute = _each_text(mark.make_absolute, bound[setting])
                gin.bind_parameter(f"jaxrl4llm.{name}.{setting}", absolute)


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to each text in a value, but not to a placeholder for a Python object."""
    if isinstance(value, dict):
        return {name: _each_text(change, inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_each_text(change, inner) for inner in value)
    is_text = isinstance(value, str) and not repr(value).startswith(FROM_PYTHON)
    return change(value) if is_text else value


def _construct() -> Run:
    try:
        run: Run = gin.get_configurable("jaxrl4llm.Run")()
    except UsageError as error:
        raise UsageError(without_gin_trace(error)) from None
    except RecursionError:
        reason = "a setting refers to the record that holds it, as in Run.seed = @Run(); remove it."
        raise UsageError(reason) from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"the settings cannot be built: {without_gin_trace(error)}") from error
    return run


class _Reference(str):
    """The text of a gin reference or macro, whose `repr` has no quotation marks."""

    __repr__ = str.__str__


class _AsWritten(config_parser.ParserDelegate):
    """A delegate for gin's parser that keeps references and macros as text."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Reference:
        return _Reference(f"@{scoped_configurable_name}()")

    def macro(self, macro_name: str) -> _Reference:
        return _Reference(f"%{macro_name}")


def _key(statement: Any) -> str:
    """Returns a statement's name as it is recorded: `[scope/]Name.setting`, or a macro's."""
    scoped = f"{statement.scope}/{statement.selector.rpartition('.')[2]}".lstrip("/")
    return f"{scoped}.{statement.arg_name}".rstrip(".")


def _reaches(binding: Binding, statement: Any) -> bool:
    """Whether a user's binding applies to the name in a statement that the run has read."""
    if not binding.setting:
        return _key(statement) == binding.name
    in_scope = not binding.scope or f"{statement.scope}/".startswith(f"{binding.scope}/")
    return in_scope and statement.selector.rpartition(".")[2] == binding.name


def _check_all_used(reader: Reader, statements: list[Any]) -> None:
    """Refuses a binding that nothing reads. Gin ignores one, so a mistyped scope would hide."""
    used = [b for b in reader.bindings if any(_reaches(b, statement) for statement in statements)]
    # A flag may stand for several bindings, of which a run reads one.
    flags_used = {binding.place for binding in used if binding.place.startswith("--")}
    for binding in reader.bindings:
        # A file may configure a part that it brings in, although a later layer replaces the part.
        replaced = binding.file and not binding.scope and binding.name in reader.mentions
        if not (replaced or binding in used or binding.place in flags_used):
            name = f"{binding.scope}/{binding.name}.{binding.setting}".strip("/.")
            _refuse_peers_binding(name)
            advice = "Nothing in this run reads it, so it would have no effect."
            require(
                not binding.place.startswith("--") or binding.name not in _WITH_ALTERNATIVES,
                f"{binding.place}: this run has no {binding.name}, and what it has instead takes "
                "no such setting; leave the flag out, or choose another recipe.",
            )
            error = unknown("setting", name, map(_key, statements), advice)
            raise UsageError(f"{binding.place}: {error}".replace("unknown", "unused", 1))


def _record(
    name: str,
    reader: Reader,
    statements: list[Any],
    objects: dict[str, Any],
    described: Mapping[str, str],
) -> Recorded:
    """Writes the settings in force as the text of `config.gin`, with secrets redacted.

    `described` has a few words for each keyword whose object went round gin.
    """
    values = {_key(s): repr(s.value) for s in statements if _key(s) != "Run.out"}
    values |= {SETTINGS[keyword]: f"'{placeholder(words)}'" for keyword, words in described.items()}
    if values["Run.epochs"] != "None":
        del values["Run.steps"]
    as_given, values = values, redact_settings(values)
    names = re.findall(r"@(?:\w+/)*(\w+)\(", " ".join(values.values()))
    modules = [*reader.imports, *filter(None, map(USER_MODULES.get, names))]
    imports = [import_line(module) for module in dict.fromkeys(modules)]
    text, owner = ["# Every setting of this run.", *filter(None, imports)], None
    for key, value in values.items():
        previous, owner = owner, key.rpartition(".")[0]
        if owner != previous:
            text.append("")
        text.append(f"{key} = {value}")
    chosen = frozenset(
        _key(statement)
        for statement in statements
        for binding in reader.bindings
        if binding.setting == statement.arg_name and _reaches(binding, statement)
    )
    given = {SETTINGS[keyword]: value for keyword, value in objects.items()}
    has_objects = any(FROM_PYTHON in value for value in values.values())
    is_partial = has_objects or None in imports or values != as_given
    return Recorded(name, "\n".join(text) + "\n", values, is_partial, given, chosen)
