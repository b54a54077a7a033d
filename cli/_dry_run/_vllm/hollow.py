"""Builds one rank's model on torch's meta device, where tensors have shapes and no memory."""

from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor import model_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.workspace import init_workspace_manager

from ....kv_connector._vllm.loading import models_of

_META = torch.device("meta")


def build_model(config: VllmConfig, rank: int) -> None:
    """Build a rank's model. Its layers register in `config`, where vLLM finds their specs."""
    with set_current_vllm_config(config):
        _become_rank(config, rank)
        init_workspace_manager(_META)
        with patch.object(model_loader, "get_model_loader", _HollowLoader), _META, _OnMeta():
            model = model_loader.get_model(vllm_config=config)
            has_drafter = len(models_of(config)) > 1
            if has_drafter and parallel_state.get_pp_group().is_last_rank:
                init_speculator(config, _META, MagicMock()).load_model(model)
        current_platform.update_block_size_for_backend(config)


def _become_rank(config: VllmConfig, rank: int) -> None:
    """Make vLLM's own groups of ranks, over a backend that connects to nobody."""
    parallel = config.parallel_config
    distributed = torch.distributed
    new_group = distributed.new_group
    coordinator = parallel_state.GroupCoordinator

    def unconnected(group_ranks: Any, local_rank: int, group_name: str, **_: Any) -> Any:
        return coordinator(group_ranks, local_rank, "fake", False, group_name=group_name)

    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    size = parallel.world_size_across_dp
    distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    with (
        patch.object(distributed, "new_group", lambda ranks, **_: new_group(ranks)),
        patch.object(parallel_state, "GroupCoordinator", unconnected),
        patch.object(parallel_state, "_node_count", lambda _: parallel.nnodes),
    ):
        parallel_state._WORLD = parallel_state.init_world_group(list(range(size)), 0, "fake")
        parallel_state.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )


class _HollowLoader(model_loader.DummyModelLoader):
    """A loader that creates the model and does not fill in its weights."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config

    def load_model(self, vllm_config: VllmConfig, model_config: Any, prefix: str = "") -> Any:
        with set_default_torch_dtype(model_config.dtype):
            return self.create_model(vllm_config, model_config, prefix)


class _OnMeta(TorchFunctionMode):
    """Sends to the meta device even the tensors for which a layer names the accelerator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs and _is_accelerator(kwargs["device"]):
            kwargs["device"] = _META
        if func is torch.Tensor.to:
            args = [_META if _is_accelerator(each) else each for each in args]
        return func(*args, **kwargs)


def _is_accelerator(place: object) -> bool:
    if type(place) is int:  # torch takes a bare number as an accelerator's index.
        return True
    return isinstance(place, str | torch.device) and str(place).startswith("cuda")
