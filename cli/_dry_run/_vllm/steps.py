"""The steps of a start-up: vLLM's parser, its config, kvtier's refusals, the cache."""

import dataclasses
import json
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext

from ....kv_connector._vllm.cache_groups import refuse_by_config
from ....kv_connector._vllm.event_privacy import refuse_open_stream
from ....kv_connector._vllm.loading import refuse_lasting_tiers, require_plugin
from ....tiering._config import SetupError, parse_settings
from ..messages import Answer, Connector, Doubt, Placement, Question, Refusal
from .arguments import first_engine, parse
from .blame import blame, describe
from .caches import read_layout


def answer(question: Question, stood_in: bool, find: Callable[[Any], Any]) -> Answer:
    """`find` gives kvtier's part of a `KVTransferConfig`, as the plugin finds it."""
    # vLLM inspects a model's class in yet another process, which would not have the stand-in.
    registry._run_in_subprocess = lambda fn: fn()
    found = Answer(stood_in)
    try:
        args = parse(question.arguments)
        if question.model:
            args.model = question.model
            args.skip_tokenizer_init = True
        if question.needs_kvtier:
            found.connector = _connector(args.kv_transfer_config, find(args.kv_transfer_config))
        config = _configure(args, found.connector)
        found.placement = _placement(args, config)
    except Exception as error:  # vLLM has no one type for what it refuses.
        traceback.print_exc()
        found.stop = blame(error, stood_in)
        return found
    try:
        found.layout = read_layout(config)
    except SetupError as error:
        found.stop = Refusal(str(error))
    except Exception as error:  # A model may need real tensors, or a real device, to be built.
        traceback.print_exc()
        found.stop = Doubt(f"vLLM could not build it without weights: {describe(error)}")
    return found


def _connector(transfer: Any, ours: Any) -> Connector:
    if not ours:
        raise SetupError('the command has no --kv-transfer-config that names "KVTierConnector"')
    _require_registered(ours)
    # A copy, since vLLM writes to these dictionaries.
    flag, settings = json.loads(
        json.dumps([dataclasses.asdict(transfer), ours.kv_connector_extra_config])
    )
    return Connector(flag, settings)


def _configure(args: Namespace, connector: Connector | None) -> VllmConfig:
    settings = parse_settings(connector.settings) if connector else None
    engine_args = AsyncEngineArgs.from_cli_args(first_engine(args))
    usage = UsageContext.OPENAI_API_SERVER
    config: VllmConfig = engine_args.create_engine_config(usage, args.headless)
    transfer = config.kv_transfer_config
    if connector and transfer and transfer.kv_connector != connector.flag["kv_connector"]:
        raise SetupError(
            f"--kv-offloading-size replaces kvtier with {transfer.kv_connector}:"
            " remove it, and set host_size"
        )
    refuse_by_config(config)
    if settings:
        refuse_open_stream(config, settings)
    if settings and settings.lasting:
        require_plugin()
        refuse_lasting_tiers(config)
    return config


def _require_registered(ours: Any) -> None:
    """vLLM would only say that it knows no such connector."""
    if ours.kv_connector_module_path or ours.kv_connector in KVConnectorFactory._registry:
        return
    fix = "install kvtier with pip" if envs.VLLM_PLUGINS is None else "add kvtier to VLLM_PLUGINS"
    raise SetupError(f"vLLM does not load the plugin that provides {ours.kv_connector}: {fix}")


def _placement(args: Namespace, config: VllmConfig) -> Placement:
    parallel = config.parallel_config
    supervised = args.data_parallel_multi_port_external_lb
    return Placement(
        args.data_parallel_size_local if supervised else parallel.data_parallel_size_local,
        parallel.data_parallel_rank,
        parallel.nnodes_within_dp,
        parallel.use_ray and parallel.world_size_across_dp > 1,
    )
