"""Make argparse's parser from annotated functions. A dataclass argument is a group of options."""

import argparse
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

MOST_WHOLE = 2**31 - 1


@dataclass(frozen=True)
class Flag:
    """Goes in `Annotated`. The argument's type says how it is read, and its name is the flag."""

    help: str
    metavar: str | None = None
    panel: str | None = None  # its heading in the help
    short: str | None = None
    least: int = 1  # of a whole number
    most: int = MOST_WHOLE

    def whole_number(self, text: str) -> int:
        if text.isdecimal() and self.least <= int(text) <= self.most:
            return int(text)
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from {self.least} to {self.most:,}"
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[0].upper()}{message[1:]}; see `{self.prog} --help`.")


def run_command(
    commands: Mapping[str, Callable[..., None]], about: str, version: str, arguments: Sequence[str]
) -> None:
    """Call the command that `arguments` name. A mistake in them is a `ValueError`."""
    style: Any = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = _Parser("jaxhmm", description=about, **style)
    parser.add_argument("--version", action="version", version=f"jaxhmm {version}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", dest="name", required=True)
    for name, command in commands.items():
        text = inspect.getdoc(command) or ""
        own = choices.add_parser(name, help=text.partition("\n")[0], description=text, **style)
        _add_arguments(own, command)
    try:
        if arguments[0] in commands:  # only thus may an optional argument come after an option
            name, found = (
                arguments[0],
                choices.choices[arguments[0]].parse_intermixed_args(arguments[1:]),
            )
        else:
            parser.parse_args(arguments[:1])
            parser.error("name a command first")
    except SystemExit:  # after the help or the version
        return
    command, values = commands[name], vars(found)
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(group := parameter.annotation):
            own_values = {field.name: values.pop(field.name) for field in fields(group)}
            values[name] = parameter.annotation(**own_values)
    command(**values)


def _parameters(function: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(parameter.annotation):
            for field in _parameters(parameter.annotation):
                yield field.replace(kind=field.KEYWORD_ONLY)
        else:
            yield parameter


def _add_arguments(parser: argparse.ArgumentParser, command: Callable[..., None]) -> None:
    """What is not keyword-only is positional, and the usage line shows only what is required."""
    panels: dict[str | None, Any] = {None: parser}
    usage = ["%(prog)s"]
    for parameter in _parameters(command):
        kind, option = get_args(parameter.annotation)
        settings = {"help": option.help.replace("%", "%%")} | _reading(kind, option)
        if option.panel not in panels:
            panels[option.panel] = parser.add_argument_group(option.panel)
        if parameter.kind != parameter.KEYWORD_ONLY:
            optional = parameter.default is not parameter.empty
            parser.add_argument(parameter.name, nargs="?" if optional else None, **settings)
            usage.append(f"[{option.metavar}]" if optional else option.metavar)
            continue
        flags = [*filter(None, [option.short]), "--" + parameter.name.replace("_", "-")]
        if parameter.default is parameter.empty:
            settings["required"] = True
            usage += [flags[0], option.metavar]
        panels[option.panel].add_argument(*flags, default=parameter.default, **settings)
    parser.usage = " ".join([*usage, "[options]"])


def _reading(kind: Any, option: Flag) -> dict[str, Any]:
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is list:
        return {"action": "append"} | _reading(get_args(kind)[0], option)
    return {"type": option.whole_number if kind is int else kind, "metavar": option.metavar}
