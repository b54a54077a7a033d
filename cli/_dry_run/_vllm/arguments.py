"""Runs `vllm serve` up to the point where it would start a server."""

import contextlib
from argparse import Namespace
from typing import Any, NoReturn

from vllm.entrypoints.cli import serve
from vllm.entrypoints.common import cli_args
from vllm.entrypoints.launchers import dp_supervisor
from vllm.utils.argparse_utils import FlexibleArgumentParser

_RUNNERS = ("run_server", "run_multi_api_server", "run_headless", "run_dp_supervisor")


class _ReadyError(Exception):
    """Not a fault: it ends the command where a server would start."""


class _Parser(FlexibleArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise ValueError((message or "it would only print its help").split("error: ", 1)[-1])


def parse(arguments: list[str]) -> Namespace:
    """Raises whatever vLLM does."""
    command = serve.ServeSubcommand()
    parser = _Parser(prog="vllm")  # type: ignore[no-untyped-call]
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args: Namespace = parser.parse_args(["serve", *arguments])
    command.validate(args)
    args.grpc = False  # That server is chosen first, and has the same engine.
    vars(serve).update(dict.fromkeys(_RUNNERS, _stop))
    with contextlib.suppress(_ReadyError):
        command.cmd(args)
    if not args.headless:
        cli_args.init_parser_plugin(args)
        cli_args.validate_api_server_args(args)
    return args


def first_engine(args: Namespace) -> Namespace:
    """A supervisor starts a server for each rank, with other arguments than its own."""
    supervised = args.data_parallel_multi_port_external_lb
    return dp_supervisor._build_vllm_dp_server_args(args, 0) if supervised else args


def _stop(*_: Any) -> NoReturn:
    raise _ReadyError
