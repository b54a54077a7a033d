"""The steps of a start-up: vLLM's parser, its config, kvtier's refusals, and the cache's plan."""

import dataclasses
import json
import traceback
from argparse import Namespace
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext

from ....kv_connector._flag import CONNECTOR_NAME
from ....kv_connector._plugin import find_kvtier
from ....kv_connector._vllm.cache_groups import refuse_by_config
from ....kv_connector._vllm.event_privacy import refuse_open_stream
from ....kv_connector._vllm.loading import refuse_lasting_tiers, require_plugin
from ....tiering._config import SetupError
from ....tiering._registry import parse_settings
from ..messages import Answer, Connector, Placement, Question
from .arguments import first_engine, parse
from .blame import blame_command, blame_model
from .caches import read_geometry


def answer(question: Question, stood_in: bool) -> Answer:
    """Take a `vllm serve` command through start-up, until a step fails or the cache is planned.

    Every exception is caught and judged, since vLLM has no one type of error for what it refuses.
    """
    # vLLM inspects a model's class in yet another process, which would not have the stand-in.
    registry._run_in_subprocess = lambda fn: fn()
    found = Answer(stood_in)
    try:
        args = parse(question)
        if question.needs_kvtier:
            found.connector = _connector(args.kv_transfer_config)
        if _is_one_local_engine(args):
            found.placement = Placement()  # This is known even if the model cannot be fetched.
        config = _configure(args, found.connector)
        found.placement = _placement(args, config)
        found.is_configured = True
    except Exception as error:
        traceback.print_exc()
        found.stop = blame_command(error, stood_in)
        return found
    try:
        found.geometry = read_geometry(config)
    except Exception as error:
        traceback.print_exc()
        found.stop = blame_model(error)
    return found


def _connector(transfer: Any) -> Connector:
    ours = find_kvtier(transfer)
    if ours is None:
        raise SetupError(f'the command has no --kv-transfer-config that names "{CONNECTOR_NAME}"')
    _require_registered(ours)
    # These are copies, because vLLM later writes to its own dictionaries.
    flag = json.loads(json.dumps(dataclasses.asdict(transfer)))
    settings = json.loads(json.dumps(ours.kv_connector_extra_config))
    return Connector(flag, settings)


def _require_registered(ours: Any) -> None:
    """Say why the plugin is missing. vLLM would only say that it knows no such connector."""
    if ours.kv_connector_module_path or ours.kv_connector in KVConnectorFactory._registry:
        return
    fix = "install kvtier with pip" if envs.VLLM_PLUGINS is None else "add kvtier to VLLM_PLUGINS"
    raise SetupError(f"vLLM does not load the plugin that provides {ours.kv_connector}: {fix}")


def _configure(args: Namespace, connector: Connector | None) -> VllmConfig:
    """Have vLLM build its config, and put it through kvtier's refusals."""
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


def _is_one_local_engine(args: Namespace) -> bool:
    is_one_engine = args.data_parallel_size == 1 and envs.VLLM_DP_SIZE == 1
    return bool(is_one_engine and args.nnodes == 1 and args.distributed_executor_backend != "ray")


def _placement(args: Namespace, config: VllmConfig) -> Placement:
    parallel = config.parallel_config
    if args.data_parallel_multi_port_external_lb:
        engines = args.data_parallel_size_local  # The config is that of the first engine alone.
    else:
        engines = parallel.data_parallel_size_local
    return Placement(
        engines=engines,
        first_rank=parallel.data_parallel_rank,
        machines=parallel.nnodes_within_dp,
        by_ray=parallel.use_ray and parallel.world_size_across_dp > 1,
    )
