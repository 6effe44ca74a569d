"""What the command line tells the user, on standard error."""

import sys
from collections.abc import Callable, Iterable

from jaxhmm.cli.options import FLAGS
from jaxhmm.inputs.messages import Message, Option, Place


def say(text: str) -> None:
    """Print one line as it is: no markup is interpreted, so a user's names stay text."""
    print(text, file=sys.stderr, flush=True)


def in_command_terms(message: object, place: Callable[[Place], str] = str) -> str:
    """A notice, a warning or an error on one line, with any arguments spelled as options."""
    if isinstance(message, Exception) and message.args and isinstance(message.args[0], Message):
        message = message.args[0]
    text = message.worded(_option, place) if isinstance(message, Message) else str(message)
    return " ".join(text.splitlines())


def _option(option: Option) -> str:
    if option.name not in FLAGS:
        return "the data" if option.name == "y" else str(option)
    flag, value = FLAGS[option.name], option.value
    if isinstance(value, bool):
        return flag if value != (option.name == "pool") else f"no {flag}"
    return flag if value is None or value is ... else f"{flag} {_spelled(value)}"


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={own}" for name, own in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_spelled, value)).replace(", ", ",")  # one word for the shell
    return str(value)


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a sentence, cutting a long list short."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
