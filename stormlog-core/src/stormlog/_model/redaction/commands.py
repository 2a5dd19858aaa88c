"""Keep what is known to be harmless of a command line: programs, scripts, flags and numbers."""

import re
from collections.abc import Iterator, Sequence

from stormlog._model.redaction.text import code
from stormlog._model.redaction.values import HIDDEN, announces_secret, is_name, is_value
from stormlog._process.originals import os

_LONGEST_COMMAND = 1000
_MOST_ARGUMENTS = 500
_PYTHON = re.compile(r"(?:[Pp]ython|pypy)[\d.]*[tw]?(?:\.exe)?")
_SHELL = re.compile(r"(?:ba|da|k|z)?sh")
# What starts another program, which is then as harmless as the first word is.
_LAUNCHERS = {
    *("accelerate", "coverage", "deepspeed", "env", "exec", "mpiexec", "mpirun", "nice", "nohup"),
    *("poetry", "pytest", "sbatch", "srun", "stormlog", "timeout", "torchrun", "uv"),
    *("cProfile", "pdb", "torch.distributed.launch", "torch.distributed.run"),
}
_PATH = re.compile(r"(?:[A-Za-z]:)?[^\s:@=?&;|<>$`]+")
_SCRIPT = re.compile(
    r"(?:[A-Za-z]:)?[^:@=?&;|\n]+\.(?:py(?:::\w+)*|pyz|sh|ipynb|sbatch|ya?ml|toml)"
)
# Names such as `load-in-4bit`, `useGPU` and `w2v2`, whose parts are too short to be a secret.
_PART = r"(?:[A-Za-z]{1,8}|[a-z]{0,8}(?:\d{1,3}[a-z]{0,6}){1,2})"
_SHORT_PARTS = re.compile(rf"(?=[a-zA-Z])(?![^-_]{{9}}){_PART}(?:[-_](?![^-_]{{9}}){_PART}){{0,5}}")
_MODULE = re.compile(r"[^\W\d][\w.]*")
_RAY_TITLE = re.compile(r"ray::[\w.]+")
_OPERATORS = {"&&", "||", ";", "|", "&"}
_SHELL_WORD = re.compile(r"""&&|\|\||[;|&]|(?:"[^"]*"?|'[^']*'?|\\.?|[^\s;|&"'\\])+""", re.DOTALL)


def command_line(arguments: Sequence[str]) -> str:
    return " ".join(_judged(arguments[:_MOST_ARGUMENTS]))[:_LONGEST_COMMAND]


def _judged(arguments: Sequence[str]) -> Iterator[str]:
    # The name of the innermost program so far, and the word before this one.
    program, previous, is_first = "", "", True
    for word in arguments:
        name = _base_name(word)
        is_python = bool(_PYTHON.fullmatch(program))
        is_code = bool(re.fullmatch(r"-[A-Za-z]*c", previous))
        if _announces(previous) and not word.startswith("--"):
            yield HIDDEN
        elif is_code and _SHELL.fullmatch(program):
            program = ""
            yield from _shell(word)
        elif is_code and is_python:
            program = ""
            # It tells a spawned worker from the resource tracker.
            yield code(word) if word.startswith("from multiprocessing.") else HIDDEN
        elif is_first and _RAY_TITLE.fullmatch(word):
            is_first = False
            yield word
        elif word.startswith("-"):
            yield _option(word)
        elif is_first and " " in word and not word.startswith(("/", "./")) and word[1:2] != ":":
            # A process may have given itself a title.
            program, is_first = "", False
            yield from _shell(word)
        elif _is_script(word) or (
            _PATH.fullmatch(word.replace(" ", "") if is_first else word)
            and (is_first or _is_program(word, program, previous))
        ):
            program, is_first = name, False
            yield word
        else:
            yield _setting(word, previous)
        previous = word


def _is_script(word: str) -> bool:
    """With a space in it, it may be a whole command that happens to end in a file's name."""
    return bool(_SCRIPT.fullmatch(word)) and (len(word.split()) == 1 or os.access(word, os.F_OK))


def _is_program(word: str, program: str, previous: str) -> bool:
    name = _base_name(word)
    if _PYTHON.fullmatch(name) or _SHELL.fullmatch(name) or name in _LAUNCHERS:
        return True
    if previous in ("-m", "--module"):
        return bool(
            _MODULE.fullmatch(word) and (_PYTHON.fullmatch(program) or program in _LAUNCHERS)
        )
    # A script need not end in .py.
    return bool(_PYTHON.fullmatch(program)) and (
        _base_name(previous) == program or previous in ("-u", "-B", "-O", "-I", "-s", "-E")
    )


def _shell(text: str) -> Iterator[str]:
    command: list[str] = []
    for word in _SHELL_WORD.findall(text[: 4 * _LONGEST_COMMAND])[:_MOST_ARGUMENTS]:
        if word in _OPERATORS:
            yield from (*_judged(command), word)
            command = []
        elif not command and re.search(r"""[\s"'\\]""", word):
            command.append(word if re.match(r"\w+=", word) and " " not in word else _masked(word))
        else:
            command.append(word[1:-1] if word[0] == word[-1] in "'\"" else word)
    yield from _judged(command)


def _masked(word: str) -> str:
    """A first word in quotes, which must not be taken for a title and be divided again."""
    name, equals, _ = word.partition("=")
    return f"{name}={HIDDEN}" if equals and is_name(name) else HIDDEN


def _option(word: str) -> str:
    flag, equals, value = word.partition("=")
    name = flag.lstrip("-")
    if not name or is_value(word):
        return word if not equals else HIDDEN
    if flag.startswith("--"):
        is_flag = is_name(name) or _SHORT_PARTS.fullmatch(name)
        return f"{flag}{equals and '=' + value_of(name, value)}" if is_flag else HIDDEN
    # After one dash, a value may follow the first letter at once: `-j8`, `-pPASSWORD`.
    if (len(name) <= 3 and name.isalpha()) or is_value(name) or announces_secret(name):
        return f"{flag}{equals and '=' + value_of(name, value)}"
    return f"{word[:2]}{value_of('', word[2:])}" if word[1].isalpha() else HIDDEN


def _setting(word: str, previous: str) -> str:
    """As `env` and Hydra take them. Base64 may end in `=`, and has nothing after it."""
    name, _, value = word.partition("=")
    bare = name.lstrip("+~")
    # An option's value may have `=` in it by chance.
    is_of_option = previous.startswith("-") and "=" not in previous and previous != "--"
    if (
        value.strip("=")
        and is_name(bare)
        and (not is_of_option or is_value(bare) or bare.isupper())
    ):
        return f"{name}={value_of(bare, value)}"
    return value_of("", word)


def value_of(name: str, value: str) -> str:
    """What may be shown of the value of an option or a variable."""
    parts = re.split("[,:]", value.strip("[]()"))
    is_harmless = len(parts) <= 16 and all(map(is_value, parts))
    if value and (announces_secret(name) or not (is_harmless or _is_script(value))):
        return HIDDEN
    return value


def _announces(word: str) -> bool:
    return word.startswith("-") and announces_secret(word.lstrip("-"))


def _base_name(word: str) -> str:
    return word.replace("\\", "/").rpartition("/")[2]
