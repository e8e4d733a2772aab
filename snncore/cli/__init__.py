"""The `snncore` command."""

import argparse
from collections.abc import Sequence

import snncore
from snncore.cli import bench, check, dump, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="snncore", description=snncore.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"info": info, "bench": bench, "check": check, "dump": dump}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(argv)
    try:
        status: int = options.run(options)
    except (snncore.SnnError, ValueError, TypeError, OSError) as error:
        parser.exit(2, f"snncore: {error}\n")
    return status
