"""The `rlpatch` command. Each subcommand is a module with `describe(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from rlpatch.core.errors import RlpatchError
from rlpatch.core.messages import tell
from rlpatch.core.paths import working_folder
from rlpatch.settings import check_flag
from rlpatch.tools.cli import (
    check,
    demo,
    diagnose,
    doctor,
    launch,
    recipe,
    rehearse,
    report,
    status,
    streams,
    top,
    trace,
    tune,
    verify,
)
from rlpatch.version import __version__

COMMANDS = {
    "run": launch,
    "verify": verify,
    "tune": tune,
    "status": status,
    "diagnose": diagnose,
    "report": report,
    "top": top,
    "trace": trace,
    "check": check,
    "rehearse": rehearse,
    "recipe": recipe,
    "doctor": doctor,
    "demo": demo,
}
BAD_INPUT = 2
INTRODUCTION = """\
rlpatch makes GRPO on verl and SkyRL faster, with the same gradients.

Start with your own launch script, unedited:
  rlpatch check train.sh            find mistakes, and see which patches will act
  rlpatch verify -- bash train.sh   compare one real batch with and without them
  rlpatch tune -- bash train.sh     time a few settings of the rollout engine
  rlpatch run -- bash train.sh      train with them
  rlpatch status                    see what they saved"""


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        """Raise the mistake, for `main` to print."""
        raise RlpatchError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit status."""
    streams.make_usable()
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        code: int = COMMANDS[arguments.subcommand].run(arguments)
        sys.stdout.flush()
        return code
    except RlpatchError as error:
        tell(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`
        return 141
    except OSError as error:
        tell(f"error: {_explain(error)}")
        return BAD_INPUT
    finally:
        streams.drop_unwritable_output()


def _explain(error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and working_folder() is None:
        return "the working folder has been deleted: change to one that exists"
    if error.filename:
        return f"{error.strerror}: {error.filename!r}"
    return error.strerror or str(error)


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse the arguments. A misspelt command or option raises an error that suggests the nearest one."""
    parser = _Parser(
        prog="rlpatch",
        description=INTRODUCTION,
        epilog="`rlpatch COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rlpatch {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="subcommand", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.describe(subparsers.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False))
    if argv and not argv[0].startswith("-"):
        check_flag(argv[0], COMMANDS, "command")
    arguments, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        options = subparsers.choices[arguments.subcommand]._option_string_actions
        check_flag(unknown[0].partition("=")[0], options, "option")
        parser.error(f"unexpected {unknown[0]!r}")
    return arguments
