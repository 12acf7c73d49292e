"""The options of a batch script: its `#SBATCH` lines, then `SBATCH_` variables, then the command line.

The last one counts. Each keeps its place, so that every warning and refusal can name it.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from apportion.errors import BadInputError
from apportion.slurm.options import SBATCH
from apportion.words import some

T = TypeVar("T")
MAX_DIRECTIVES = 1000
MAX_DIRECTIVE_CHARACTERS = 200_000
_MAX_SHOWN = 20
_DIRECTIVE = re.compile(r"(?m)^#SBATCH(.*)")
_FIRST_COMMAND = re.compile(r"(?m)^[^\S\n]*+[^#\s]")
_MISWRITTEN = re.compile(r"(?im)^(?!(?-i:#SBATCH))[^\S\n]*+#[!$]?(?:SBATCH|SLURM)[^\S\n]++-")
_OF_OTHER_SCHEDULERS = re.compile(r"(?m)^#(PBS|BSUB|\$)[^\S\n]++-")
_IN_VARIABLES = """
    account chdir constraint cpus-per-gpu error exclusive export gpu-bind gpus gpus-per-node gpus-per-task gres job-name
    mem-per-cpu mem-per-gpu output partition qos reservation
"""
_VARIABLES = {f"SBATCH_{name.upper().replace('-', '_')}": name for name in _IN_VARIABLES.split()}
_VARIABLES |= {"SBATCH_ARRAY_INX": "array", "SBATCH_MEM_PER_NODE": "mem", "SBATCH_TIMELIMIT": "time"}
IN_SCRIPT, IN_VARIABLE, ON_COMMAND_LINE = range(3)


class Given(NamedTuple):
    name: str
    value: str
    source: int
    place: str

    def __str__(self) -> str:
        value = "..." if self.name in ("export", "wrap") else self.value[:60]  # They may hold secrets.
        return f"{self.place}--{self.name}{f'={value}' * bool(self.value)}"


def tidy(text: str) -> str:
    """Without what an editor on Windows adds, at which the kernel and the shell would stumble."""
    return text.removeprefix("\ufeff").replace("\r\n" if "\n" in text else "\r", "\n")


def has_directives(text: str) -> bool:
    return bool(_DIRECTIVE.search(tidy(text)))


class Directives:
    """Collects warnings and problems while its options are read. `file` names the script in them."""

    def __init__(self, file: str, text: str, command_line: Sequence[str], env: Mapping[str, str]) -> None:
        self.given: dict[str, Given] = {}
        self.warnings: list[str] = []
        self._problems: list[str] = []
        self._file, self._text = file, tidy(text)
        if sum(map(len, command_line)) > MAX_DIRECTIVE_CHARACTERS:
            raise BadInputError(f"the options have more than {MAX_DIRECTIVE_CHARACTERS:,} characters")
        try:
            options, rest = SBATCH.read(command_line)
        except ValueError as error:
            raise BadInputError(str(error)) from None
        if rest:
            raise BadInputError(f"{rest[0]!r:.60} is not an option")
        self._ignored = {
            it.strip().lstrip("-") for name, value in options if name == "ignore" for it in value.split(",")
        }
        for each in (
            *self._in_script(),
            *(Given(name, env[it], IN_VARIABLE, f"{it}: ") for it, name in _VARIABLES.items() if env.get(it)),
            *(Given(name, value, ON_COMMAND_LINE, "") for name, value in options),
        ):
            if each.name in self._ignored:
                self.warnings.append(f"{each} is ignored, as --ignore asks")
            else:
                self.given[each.name] = each

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def get(self, name: str, read: Callable[[str], T]) -> T | None:
        """None if it is not given, or is blank, or `read` raises ValueError, which is then a problem."""
        if name in self.given and self.given[name].value.strip():
            try:
                return read(self.given[name].value)
            except ValueError as error:
                self.refuse(name, str(error))
        elif name in self.given and name not in ("dependency", "constraint", "account", "partition", "qos", "gres"):
            self.refuse(name, "it needs a value")
        return None

    def warn(self, name: str, cause: str) -> None:
        self.warnings.append(f"{self.given[name]}: {cause}")

    def refuse(self, name: str, cause: str) -> None:
        if (problem := f"{self.given[name]}: {cause}") not in self._problems:  # An option may be read twice.
            self._problems.append(problem)

    def require_no_problems(self) -> None:
        if problems := self._problems:
            more = [f"and {len(problems) - _MAX_SHOWN:,} more problems"] * (len(problems) > _MAX_SHOWN)
            raise BadInputError("\n".join([*problems[:_MAX_SHOWN], *more]))

    def _in_script(self) -> Iterator[Given]:
        text, file = self._text, self._file
        end = found.start() if (found := _FIRST_COMMAND.search(text)) else len(text)
        lines = self._numbered(_DIRECTIVE, 0, end)
        if sum(len(found[1]) for _, found in lines) > MAX_DIRECTIVE_CHARACTERS:
            raise BadInputError(f"{file}: its #SBATCH lines have more than {MAX_DIRECTIVE_CHARACTERS:,} characters")
        first_command = text.count("\n", 0, end) + 1
        for strays, cause in (
            (self._numbered(_DIRECTIVE, end, len(text)), f"it comes after the first command, on line {first_command}"),
            (self._numbered(_MISWRITTEN, 0, end), "the line must start with #SBATCH, in capitals"),
        ):
            if strays:
                self.warnings.append(f"{self._lines(strays)}: ignored, as in Slurm: {cause}")
        if foreign := self._numbered(_OF_OTHER_SCHEDULERS, 0, end):
            is_harmless = lines or foreign[0][1][1].lower() in self._ignored
            message = f"{self._lines(foreign)}: #{foreign[0][1][1]} lines are not read; write them as #SBATCH lines"
            (self.warnings if is_harmless else self._problems).append(message)
        for number, found in lines:
            yield from self._in_line(f"{file}, line {number}: ", found[1])

    def _in_line(self, place: str, line: str) -> Iterator[Given]:
        try:
            options, rest = SBATCH.read(_words(line))
            if rest[:1] in (["hetjob"], ["packjob"]):
                raise ValueError("heterogeneous jobs are not supported; submit each part as a job of its own")
            if rest:
                raise ValueError(_stray_word(rest[0]))
        except ValueError as error:
            if self._ignored.isdisjoint(re.findall(r"(?<!\S)--?([\w-]+)", line)[:1]):
                self._problems.append(f"{place}{error}")
            else:
                self.warnings.append(f"{place}ignored, as --ignore asks")
        else:
            yield from (Given(name, value, IN_SCRIPT, place) for name, value in options)

    def _numbered(self, pattern: re.Pattern[str], start: int, end: int) -> list[tuple[int, re.Match[str]]]:
        lines: list[tuple[int, re.Match[str]]] = []
        number, counted_to = 1, 0
        for found in pattern.finditer(self._text, start, end):
            if len(lines) == MAX_DIRECTIVES:
                raise BadInputError(f"{self._file} has more than {MAX_DIRECTIVES:,} lines of options")
            number, counted_to = number + self._text.count("\n", counted_to, found.start()), found.start()
            lines.append((number, found))
        return lines

    def _lines(self, lines: Sequence[tuple[int, object]]) -> str:
        return f"{self._file}, line{'s' * (len(lines) > 1)} {some([str(number) for number, _ in lines], 10)}"


def _words(line: str) -> list[str]:
    """Quotes keep spaces, and a `#` outside them starts a comment. Nothing is expanded."""
    try:
        return shlex.split(line.replace("\xa0", " "), comments=True)
    except ValueError:
        raise ValueError("a quote is not closed, or the line ends with a backslash") from None


def _stray_word(word: str) -> str:
    if word.startswith(("\u2013", "\u2014", "\u2212")):
        return f"{word!r:.60} starts with a typographic dash; write - or --"
    shown = word.partition("=")[0] or word  # What follows may be a secret.
    return f"{shown!r:.60} is not an option; quote a value with spaces, and start a comment with #"
