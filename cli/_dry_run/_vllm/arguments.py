"""Runs a server's command up to the point where it would start a server."""

import contextlib
import sys
from argparse import Namespace
from typing import Any, NoReturn
from unittest.mock import patch

from vllm.config.reasoning import ReasoningConfig
from vllm.entrypoints.cli import serve
from vllm.entrypoints.common import cli_args
from vllm.entrypoints.launchers import dp_supervisor
from vllm.entrypoints.launchers.api_server import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ..messages import Program, Question

# `vllm serve` ends by calling one of these.
_RUNNERS = ("run_server", "run_multi_api_server", "run_headless", "run_dp_supervisor")


class _ReadyError(Exception):
    """Ends a command where its server would start, and carries its parsed arguments."""


def parse(question: Question) -> Namespace:
    """Return the arguments that vLLM's server would get. Raises whatever vLLM raises."""
    with patch.object(FlexibleArgumentParser, "exit", _raise_instead_of_exiting):
        if question.program is Program.SERVE:
            args = _parse_as_serve(question)
        else:
            args = _parse_as_api_server(question)
    if not args.headless:
        cli_args.init_parser_plugin(args)
        cli_args.validate_api_server_args(args)
    return args


def first_engine(args: Namespace) -> Namespace:
    """Return the first engine's arguments. A supervisor gives each rank's server its own."""
    if args.data_parallel_multi_port_external_lb:
        return dp_supervisor._build_vllm_dp_server_args(args, 0)
    return args


def _parse_as_serve(question: Question) -> Namespace:
    command = serve.ServeSubcommand()
    parser = FlexibleArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args: Namespace = parser.parse_args(["serve", *question.arguments])
    _replace_model(args, question.model)  # Validation may already look the model up.
    command.validate(args)
    # The gRPC server has the same engine, but would start before any of the runners is reached.
    args.grpc = False
    for runner in _RUNNERS:
        setattr(serve, runner, _stop)
    with contextlib.suppress(_ReadyError):
        command.cmd(args)
    return args


def _parse_as_api_server(question: Question) -> Namespace:
    sys.argv[1:] = question.arguments
    try:
        with patch.object(entry, "run_server", _stop):
            entry.main()
    except _ReadyError as ready:
        args: Namespace = ready.args[0]
    else:
        raise AssertionError("vLLM did not try to start its server")
    _replace_model(args, question.model)
    # This program takes these two flags, but always starts one API server.
    args.headless = False
    args.data_parallel_multi_port_external_lb = False
    return args


def _replace_model(args: Namespace, model: str | None) -> None:
    if model is None:
        return
    args.model = model
    args.model_tag = model
    # The replacement may be no more than a config.json, so nothing may ask for a tokenizer.
    args.tokenizer = None
    args.skip_tokenizer_init = True
    patch.object(ReasoningConfig, "initialize_token_ids").start()


def _stop(args: Namespace) -> NoReturn:
    raise _ReadyError(args)


def _raise_instead_of_exiting(_: Any, status: int = 0, message: str | None = None) -> NoReturn:
    if message is None:
        raise ValueError("it would only print its help")
    raise ValueError(message.split("error: ", 1)[-1])
