"""The tensors that decide a worker's KV, as vLLM holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm import envs
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import get_ep_group
from vllm.distributed.stateless_coordinator import StatelessGroupCoordinator
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.offloader import get_offloader
from vllm.model_executor.parameter import SharedWeightParameter

from .._weights.watch import Checksums, Weight


class WorkerModel:
    """The parameters and saved buffers of a worker's model and drafter.

    LoRA adapters are neither, and are identified by their files.
    """

    def __init__(self, worker: Any, parallel: ParallelConfig) -> None:
        self.device: torch.device = next(_devices(worker.get_model()), torch.device("cpu"))
        self._worker = worker
        self._parallel = parallel

    def weights(self) -> Mapping[str, Weight]:
        models = {"": self._worker.get_model(), "drafter.": self._worker.get_draft_model()}
        offloaded = _offloaded()
        found: dict[str, Weight] = {}
        seen: set[int] = set()  # Tensors by id, since a drafter shares some with the model.
        for prefix, model in models.items():
            if model is None:
                continue
            experts = _expert_counts(model) if self._parallel.enable_eplb else {}
            for name, tensor in _named_tensors(model):
                if id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                for part, plain in _plain_parts(name, offloaded.get(id(tensor), tensor)):
                    count = experts.get(plain.data_ptr(), 0) if experts else 0
                    found[prefix + part] = Weight(plain, count)
        return found

    def steady_parameters(self) -> list[Callable[[], torch.Tensor]]:
        steady = {
            id(weight.tensor)
            for weight in self.weights().values()
            if weight.tensor.device == self.device and not weight.experts
        }
        return [
            partial(getattr, module, name)
            for module in self._modules()
            for name, parameter in module._parameters.items()
            if id(parameter) in steady
        ]

    def hides_weights(self) -> bool:
        """Whether a kernel keeps some layer's matrix in its own form, and not as a parameter."""
        return any(map(_hides_its_matrix, self._modules()))

    def from_all_ranks(self, experts: Checksums) -> Iterable[Checksums]:
        # A rank that joins an elastic group starts alone, and would wait for the others for ever.
        if not self._parallel.enable_eplb or envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
            return [experts]
        group = get_ep_group()
        if isinstance(group, StatelessGroupCoordinator):  # torch does not know an elastic group.
            return group.tcp_store_group.all_gather_obj(experts)
        gathered: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(gathered, experts, group=group.cpu_group)
        return gathered

    def _modules(self) -> Iterator[torch.nn.Module]:
        for model in (self._worker.get_model(), self._worker.get_draft_model()):
            if model is not None:
                yield from model.modules()


def _devices(model: torch.nn.Module) -> Iterator[torch.device]:
    """The accelerator of each parameter that is on one."""
    return (each.device for each in model.parameters() if each.device.type not in ("cpu", "meta"))


def _hides_its_matrix(layer: torch.nn.Module) -> bool:
    """Whether this is a linear or expert layer, and none of its parameters holds its weights."""
    if not isinstance(getattr(layer, "quant_method", None), LinearMethodBase | FusedMoEMethodBase):
        return False
    return not any(
        "weight" in name and "scale" not in name and parameter.numel() and not parameter.is_meta
        for name, parameter in layer.named_parameters()
    )


def _named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A model's parameters, and its buffers that are saved and hold floats.

    The other buffers are tables and scratch space.
    """
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{path}.{name}", parameter
        if vars(module).get("_fp8_dynamic_scale"):  # Each image sets this encoder's scales anew.
            continue
        for name, buffer in module._buffers.items():
            is_saved = name not in module._non_persistent_buffers_set
            if buffer is not None and is_saved and buffer.is_floating_point():
                yield f"{path}.{name}", buffer


def _plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The named tensors that hold a weight's bytes. Some quantized weights only wrap those."""
    parts: Mapping[Any, Any]
    if isinstance(tensor, SharedWeightParameter):
        parts = tensor.partitions
    elif is_traceable_wrapper_subclass(tensor):
        attributes = tensor.__tensor_flatten__()[0]
        parts = {attribute: getattr(tensor, attribute) for attribute in attributes}
    else:
        yield name, tensor
        return
    for part, inner in parts.items():
        yield from _plain_parts(f"{name}.{part}", inner)


def _offloaded() -> dict[int, torch.Tensor]:
    """The host copy of each offloaded parameter, by the parameter's id.

    Offloaded layers take turns in the same device buffers, so only the host copy is steady.
    """
    modules = getattr(get_offloader(), "module_offloaders", ())
    offloaders = (each for module in modules for each in module._param_offloaders.values())
    return {id(each._param): each._cpu_storage for each in offloaders}


def _expert_counts(model: torch.nn.Module) -> dict[int, int]:
    """How many experts each tensor that vLLM rebalances has, by the tensor's address."""
    layers = (layer for part in model.modules() for layer in vars(part).get("expert_weights", ()))
    return {weight.data_ptr(): len(weight) for layer in layers for weight in layer}
