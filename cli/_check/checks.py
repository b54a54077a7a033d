"""The two kinds of check: of JSON, which needs no vLLM, and of a command, which vLLM reads."""

import contextlib
import os
from typing import NamedTuple

from ...kv_connector._siblings import order_warning, refuse_split_hits
from ...kv_connector._version import require_vllm
from ...tiering._config.settings import parse_settings
from ...tiering._config.sizes import format_size
from .._dry_run.ask import ask_vllm, has_vllm
from .._dry_run.messages import (
    STAND_IN,
    Answer,
    Connector,
    Layout,
    Placement,
    Question,
    Refusal,
)
from .._known_models import UnknownError
from .._model_size import as_vllm_model, dtype_flags, layout_from_vllm, size_without_vllm
from .capacity import check_capacity, plain_layout
from .machine import check_machine
from .parse_flag import OtherClassError, check_siblings, names_module, read_flag
from .report import Report, Sizes
from .script import Launch

_GPU_BLOCK_SIZE = 64


class Options(NamedTuple):
    model: str | None
    kv_dtype: str
    counts: dict[str, int]  # Those that were given, by vLLM's name for the flag.
    prompt_tokens: int
    sizes_only: bool

    def flags(self, *leave_out: str) -> list[str]:
        counts = [f"--{name}={n}" for name, n in self.counts.items() if name not in leave_out]
        return counts + (dtype_flags(self.kv_dtype) if self.kv_dtype != "auto" else [])


def check_json(text: str, options: Options) -> Report:
    """Raises `ValueError` if the model cannot be sized."""
    if options.sizes_only and not options.model:
        raise ValueError("--sizes-only needs --model, or a `vllm serve` command")
    report = Report()
    try:
        with report.checking("settings"):
            _check_connector(report, connector := read_flag(text))
            if not options.sizes_only:
                _check_plugins(report, connector)
    except OtherClassError:
        reason = "only vLLM can tell if that module's class is kvtier's: give the whole command"
        report.add("not checked", "settings", reason)
        report.answered = False
    if not options.sizes_only:
        _check_version(report)
    if report.settings and not options.sizes_only:
        engines = options.counts.get("data-parallel-size", 1)
        check_machine(report, report.settings, Placement(engines))
    if options.model and (layout := _find_layout(report, options.model, options)):
        _check_layout(report, layout, options)
    return report


def check_launch(launch: Launch, options: Options) -> Report:
    """The options come after the command's own flags, and so replace them."""
    if not has_vllm():
        raise ValueError(
            "only vLLM can read its command, and it is not installed:"
            " give the JSON of --kv-transfer-config to check the settings alone"
        )
    report = Report()
    if not options.sizes_only:
        _check_version(report)
    in_place = as_vllm_model(options.model) if options.model else contextlib.nullcontext()
    with in_place as model, launch.surroundings():
        arguments = launch.arguments + options.flags()
        answer = ask_vllm(Question(arguments, model, elsewhere=options.sizes_only))
        if answer.connector:
            with report.checking("settings"):
                _check_connector(report, answer.connector)
        if report.settings or not answer.connector:  # Or vLLM stopped at the same bad setting.
            _note_answer(report, answer, options.sizes_only)
        if report.settings and answer.placement and not options.sizes_only:
            check_machine(report, report.settings, answer.placement)
    if answer.layout:
        _check_layout(report, answer.layout, options)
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
    """A class that is named by its module needs the plugin only to watch the weights load."""
    by_module = names_module(connector.flag)
    plugins = os.environ.get("VLLM_PLUGINS", "kvtier").split(",")
    if "kvtier" not in plugins and (not by_module or (report.settings and report.settings.lasting)):
        report.add("error", "vllm", "it would not load kvtier: add kvtier to VLLM_PLUGINS")


def _check_version(report: Report) -> None:
    if not has_vllm():
        report.add("not checked", "vllm", "it is not installed here")
        return
    with report.checking("vllm"):
        report.add("ok", "vllm", f"{require_vllm()} is supported")


def _note_answer(report: Report, answer: Answer, sizes_only: bool) -> None:
    if isinstance(answer.stop, Refusal):
        report.add("error", "command", answer.stop.message)
        return
    if answer.placement:
        report.add("ok", "command", "vLLM takes its flags, and kvtier can serve such an engine")
        if answer.stood_in and not sizes_only:
            report.add("not checked", "gpu", f"there is none, so vLLM answered for an {STAND_IN}")
    if answer.stop:
        report.add("not checked", "model" if answer.placement else "command", answer.stop.message)
        report.answered = bool(answer.placement) and not sizes_only


def _find_layout(report: Report, model: str, options: Options) -> Layout | None:
    """Only vLLM knows how it groups window layers, and how it divides a model among ranks."""
    flags = options.flags("data-parallel-size")
    try:
        size = size_without_vllm(model, options.kv_dtype)
    except UnknownError as reason:
        return layout_from_vllm(model, flags, reason)
    ranks = [options.counts.get(f"{kind}-parallel-size", 1) for kind in ("tensor", "pipeline")]
    if size.kinds == {"full"} and ranks == [1, 1]:
        block_size = options.counts.get("block-size", _GPU_BLOCK_SIZE)
        return plain_layout(size.bytes_per_token, block_size)
    try:
        return layout_from_vllm(
            model, flags, "it has window layers" if ranks == [1, 1] else "it has several ranks"
        )
    except ValueError as error:
        if ranks != [1, 1]:
            raise
        report.sizes = Sizes(size.bytes_per_token, {}, {})
        report.add("ok", "model", f"{format_size(size.bytes_per_token)} a token")
        report.add("not checked", "tokens", str(error))
        return None


def _check_layout(report: Report, layout: Layout, options: Options) -> None:
    report.sizes = Sizes(layout.bytes_per_token, {}, {})
    if report.settings:
        with report.checking("model"):
            check_capacity(report, report.settings, layout, options.prompt_tokens)
