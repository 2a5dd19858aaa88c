"""Run one of the commands, and turn whatever goes wrong into its exit code."""

import importlib
import logging
import sys

from stormlog._base.errors import StormlogError
from stormlog._profilers.commands.arguments import parse
from stormlog._profilers.commands.console import ERROR, INTERRUPTED, USAGE, CommandError, say
from stormlog._profilers.commands.tool import Tool


def run(tool: Tool, arguments: list[str] | None = None) -> int:
    try:
        parser, options = parse(tool, sys.argv[1:] if arguments is None else arguments)
        if options.action is None:
            parser.print_help()
            return 0
        if options.verbose:
            logging.basicConfig()
            logging.getLogger("stormlog").setLevel(logging.DEBUG)
        module = "track" if options.action == "monitor" else options.action
        code: int = importlib.import_module(f"{__package__}.{module}").run(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (StormlogError, ImportError, OSError) as error:
        say(f"{tool.name}: error: {error}", stream=sys.stderr)
        if isinstance(error, CommandError):
            return error.exit_code
        return ERROR if isinstance(error, OSError) else USAGE
    finally:
        # What argparse wrote would otherwise meet a closed pipe at exit.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            say(stream=stream)
    return code
