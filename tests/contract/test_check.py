"""What `KVTIER_CHECK` and the dry run rely on in the way that vLLM starts."""

import re
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from .support import assert_in_order, assert_same, source_of

API_SERVER = "vllm.entrypoints.launchers.api_server.entry"


def test_the_servers_build_their_parser_before_they_read_any_argument():
    assert_in_order("vllm.entrypoints.cli.main:main", ".subparser_init(", ".parse_args()")
    assert_in_order("vllm.entrypoints.cli.serve:ServeSubcommand.subparser_init", "make_arg_parser(")
    assert_in_order(f"{API_SERVER}:main", "make_arg_parser(", ".parse_args()", "run_server(args)")


def test_building_that_parser_runs_the_general_plugins(monkeypatch):
    from vllm import plugins
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def plugin():
        raise SystemExit("from the plugin")

    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setattr(plugins, "load_plugins_by_group", lambda group: {"a": plugin})
    with pytest.raises(SystemExit, match="from the plugin"):
        make_arg_parser(FlexibleArgumentParser())


def test_any_other_engine_runs_the_plugins_before_the_methods_that_stop_it():
    assert "load_general_plugins()" in source_of("vllm.engine.arg_utils:EngineArgs.__post_init__")
    wrapper = "vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker"
    assert_in_order(wrapper, "load_general_plugins()", "worker_class(")
    methods = resolve_name("kvtier.cli._check.in_vllm:ENGINE_STARTS")
    assert all(callable(resolve_name(method)) for method in methods)


def test_vllm_serve_ends_in_one_of_the_runners_that_the_dry_run_replaces():
    source = source_of("vllm.entrypoints.cli.serve:ServeSubcommand.cmd")
    called = set(re.findall(r"\b(run_\w+)\(args\)", source))
    assert_same(called, resolve_name("kvtier.cli._dry_run._vllm.arguments:_RUNNERS"), "runner {}")


def test_the_modules_by_which_the_dry_run_judges_an_error_exist():
    blame = resolve_name("kvtier.cli._dry_run._vllm.blame")
    modules = blame._FETCHERS + blame._PARSERS + blame._CACHE_PLANNERS
    assert [module for module in modules if not find_spec(module)] == []
