"""The two kinds of check: of JSON, which needs no vLLM, and of a command, which vLLM reads."""

import contextlib
import os
from unittest.mock import patch

from ...kv_connector._siblings import order_warning, refuse_split_hits
from ...kv_connector._version import require_vllm
from ...tiering._registry import parse_settings
from .._dry_run.ask import ask_vllm, has_vllm
from .._dry_run.messages import (
    STAND_IN,
    Answer,
    CacheGeometry,
    Connector,
    Placement,
    Question,
    Refusal,
)
from .._model_size import as_vllm_model, geometry_from_vllm
from .capacity import check_capacity, plain_layout
from .launch import Launch
from .machine import check_machine
from .options import Options
from .parse_flag import OtherClassError, check_siblings, names_module, read_flag
from .report import Report, Sizes

_GPU_BLOCK_SIZE = 64


def check_json(text: str, options: Options) -> Report:
    """Check the JSON of the settings or the flag. Raises `ValueError` if it cannot be sized."""
    if options.sizes_only and not (options.model or options.bytes_per_token):
        raise ValueError("--sizes-only needs --model, --bytes-per-token or a `vllm serve` command")
    report = Report()
    try:
        with report.checking("settings"):
            connector = read_flag(text)
            _check_connector(report, connector)
            if not options.sizes_only:
                _check_plugins(report, connector)
    except OtherClassError:
        reason = "only vLLM can tell if that module's class is kvtier's: give the whole command"
        report.add("not checked", "settings", reason)
        report.answered = False
    if not options.sizes_only:
        _check_version(report)
    if report.settings and not options.sizes_only:
        check_machine(report, report.settings, Placement(options.engine.data_parallel_size or 1))
    if geometry := _geometry_from_options(options):
        _check_sizes(report, geometry, options)
    return report


def check_launch(launch: Launch, options: Options) -> Report:
    """Check a command by a dry run. The options come after its own flags, and so replace them."""
    if options.bytes_per_token:
        raise ValueError("--bytes-per-token goes with JSON: vLLM sizes a command's model itself")
    if not has_vllm():
        raise ValueError(
            "only vLLM can read its command, and it is not installed:"
            " give the JSON of --kv-transfer-config to check the settings alone"
        )
    report = Report()
    if launch.warning:
        report.add("warning", "command", launch.warning)
    if not options.sizes_only:
        _check_version(report)
    replacement = as_vllm_model(options.model) if options.model else contextlib.nullcontext()
    with replacement as model, patch.dict(os.environ, launch.variables):
        arguments = launch.arguments + options.engine.as_arguments()
        question = Question(arguments, model, elsewhere=options.sizes_only, program=launch.program)
        answer = ask_vllm(question)
        if answer.connector:
            with report.checking("settings"):
                _check_connector(report, answer.connector)
        # If the settings are bad, the dry run stopped at the error that is already reported.
        if report.settings or not answer.connector:
            _note_answer(report, answer, options.sizes_only)
        if report.settings and answer.placement and not options.sizes_only:
            check_machine(report, report.settings, answer.placement)
    if answer.geometry:
        _check_sizes(report, answer.geometry, options)
    return report


def _check_connector(report: Report, connector: Connector) -> None:
    settings = parse_settings(connector.settings)
    check_siblings(connector.flag)
    refuse_split_hits(connector.flag)
    report.settings = settings
    report.add("ok", "settings", "valid")
    if warning := order_warning(connector.flag):
        report.add("warning", "settings", warning)


def _check_plugins(report: Report, connector: Connector) -> None:
    """Report a `VLLM_PLUGINS` list that leaves kvtier's plugin out, if the engine needs it."""
    if "kvtier" in os.environ.get("VLLM_PLUGINS", "kvtier").split(","):
        return
    # A class that is named by its module needs the plugin only to watch the weights load.
    watches_weights = report.settings is not None and report.settings.lasting
    if watches_weights or not names_module(connector.flag):
        report.add("error", "vllm", "it would not load kvtier: add kvtier to VLLM_PLUGINS")


def _check_version(report: Report) -> None:
    if not has_vllm():
        report.add("not checked", "vllm", "it is not installed here")
        return
    with report.checking("vllm"):
        report.add("ok", "vllm", f"{require_vllm()} is supported")


def _note_answer(report: Report, answer: Answer, sizes_only: bool) -> None:
    """Report how far the dry run got, and what stopped it."""
    if isinstance(answer.stop, Refusal):
        report.add("error", "command", answer.stop.message)
        return
    if answer.is_configured:
        report.add("ok", "command", "vLLM takes its flags, and kvtier can serve such an engine")
        if answer.stood_in and not sizes_only:
            report.add("not checked", "gpu", f"there is none, so vLLM answered for an {STAND_IN}")
    if answer.stop:
        subject = "model" if answer.is_configured else "command"
        report.add("not checked", subject, answer.stop.message)
        # A model that cannot be built hollow costs only its sizes, unless those were the question.
        report.answered = answer.is_configured and not sizes_only


def _geometry_from_options(options: Options) -> CacheGeometry | None:
    if options.bytes_per_token:
        return plain_layout(options.bytes_per_token, options.engine.block_size or _GPU_BLOCK_SIZE)
    if options.model:
        # The budgets are those of one data-parallel rank, however many there are.
        one_rank = options.engine._replace(data_parallel_size=None)
        return geometry_from_vllm(options.model, one_rank.as_arguments())
    return None


def _check_sizes(report: Report, geometry: CacheGeometry, options: Options) -> None:
    report.sizes = Sizes(geometry.bytes_per_token, {}, {})
    if report.settings:
        with report.checking("model"):
            check_capacity(report, report.settings, geometry, options.prompt_tokens)
