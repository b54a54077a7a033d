"""The check of a worker's weights, on plain modules."""

import copy
import random
import time
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from kvtier.kv_connector._vllm import model_tensors
from kvtier.kv_connector._vllm.model_tensors import WorkerModel
from kvtier.kv_connector._weights.checksums import checksums
from kvtier.kv_connector._weights.watch import WeightWatch
from tests.plants import wrap

pytestmark = pytest.mark.every_release
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    with torch.device(request.param), torch.no_grad():
        yield request.param


def watch_of(model, drafter=None, rebalances=False):
    worker = SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: drafter)
    parallel = SimpleNamespace(enable_eplb=rebalances, enable_elastic_ep=False)
    return WeightWatch(WorkerModel(worker, parallel), time.monotonic)


def layers():
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.Linear(7, 3)).bfloat16()
    model.register_buffer("scale", torch.ones(()))
    model.register_buffer("table", torch.ones(9), persistent=False)
    model.register_buffer("counts", torch.ones(9, dtype=torch.int64))
    return model


def test_a_check_that_was_held_up_does_not_put_off_the_next():
    worker = SimpleNamespace(get_model=layers().eval, get_draft_model=lambda: None)
    clock = iter([0, 3, 10, 12, 20, 80]).__next__
    watch = WeightWatch(WorkerModel(worker, SimpleNamespace(enable_eplb=False)), clock)
    assert [watch.check().seconds for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("size", [1, 7, 4096 * 8, 3 * 4096 * 8 + 5])
def test_any_one_bit_changes_the_checksum(device, size):
    tensor, chance = torch.randint(256, (size,), dtype=torch.uint8), random.Random(size)
    before = checksums(tensor)
    for at in {0, size - 1, *(chance.randrange(size) for _ in range(50))}:
        tensor[at] ^= (bit := 1 << chance.randrange(8))
        assert checksums(tensor) != before
        tensor[at] ^= bit
    assert checksums(tensor) == before


@pytest.mark.parametrize("distance", [1, 2, 4096 * 2, 4096 * 2 + 2])
def test_values_that_change_places_change_the_checksum(device, distance):
    tensor = torch.randn(4 * 4096 * 2)
    before = checksums(tensor)
    tensor[[0, distance]] = tensor[[distance, 0]]
    assert checksums(tensor) != before


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(300, 200).T,
        lambda: torch.randn(300, 200).to(torch.float8_e4m3fn).T,
        lambda: torch.randn(60_001).half()[1:],
        lambda: torch.randn(1).expand(5),
        lambda: torch.randn(()),
    ],
)
def test_any_layout_is_read_to_its_end(device, make):
    before = checksums(tensor := make())
    tensor[(-1,) * tensor.dim()] = 96.0
    assert checksums(tensor) != before


CHANGES = {
    "in place": lambda model: model[1].bias.data.add_(1),
    "a new tensor": lambda model: setattr(model[0].weight, "data", model[0].weight + 1),
    "another size": lambda model: setattr(model[1].bias, "data", model[0].bias.clone()),
    "no memory": lambda model: model[1].to("meta"),
    "a saved buffer": lambda model: model.scale.mul_(2),
    "one more layer": lambda model: model.append(torch.nn.Linear(2, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("in_drafter", [False, True])
def test_each_kind_of_change_is_counted_once(device, change, in_drafter):
    watch = watch_of(model := layers(), drafter := layers())
    watch.sample()
    assert watch.check().changes == 0
    CHANGES[change](drafter if in_drafter else model)
    watch.sample()
    answer = watch.check()
    watch.sample()
    assert (answer.changes, watch.check().changes) == (1, 1)
    assert answer.is_complete and answer.tensor.startswith("drafter.") == in_drafter


def test_scratch_space_and_a_move_are_no_change(device):
    watch = watch_of(model := layers())
    model.table.add_(1)
    model.counts.add_(1)
    model[0].weight.data = model[0].weight.clone()
    watch.sample()
    assert watch.check().changes == 0


def test_an_encoders_running_scales_are_no_change(device):
    model = layers()
    model._fp8_dynamic_scale = True
    watch = watch_of(model)
    model.scale.mul_(2)
    assert watch.check().changes == 0


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_update_is_a_change_if_a_kernel_hides_its_weights(device, is_packed):
    model = layers()
    model[0].quant_method = object.__new__(UnquantizedLinearMethod)
    if is_packed:
        model[0].weight.data = torch.empty(0)
    watch = watch_of(model)
    assert watch.check().changes == 0
    watch.pause()
    watch.note_rewrite()
    watch.resume()
    assert watch.check().changes == is_packed


def test_a_change_that_is_undone_shows_in_a_sample(device):
    watch = watch_of(model := layers())
    first = copy.deepcopy(model.state_dict())
    model[0].weight.add_(1)
    watch.sample()
    model.load_state_dict(first)
    watch.sample()
    assert watch.check().changes == 1


def test_nothing_is_judged_while_the_weights_are_away(device):
    watch = watch_of(model := layers())
    first = copy.deepcopy(model.state_dict())
    watch.pause()
    model[0].weight.zero_()
    assert not watch.check().is_complete
    model.load_state_dict(first)
    watch.resume()
    assert watch.check()[:3] == (0, "", True)


def test_an_update_that_overtakes_a_check_is_no_change(device, monkeypatch):
    watch = watch_of(model := layers())
    weight = model[0].weight

    def begin_update(real, self, *args):
        watch.is_paused = True
        model[0].weight = torch.nn.Parameter(weight.to("meta"))
        return real(self, *args)

    def end_update(real, self):
        listed = real(self)
        model[0].weight = weight
        watch.resume()
        return listed

    wrap(monkeypatch, WeightWatch, "_compare", begin_update)
    wrap(monkeypatch, WorkerModel, "weights", end_update)
    assert watch.check().changes == 0


def test_experts_that_move_between_slots_and_ranks_are_no_change(device, monkeypatch):
    experts = torch.randn(6, 100, 200)
    model = layers()
    model.experts = torch.nn.Parameter(experts[:3].clone())
    model.expert_weights = [[model.experts.view(3, -1)]]

    def from_all_ranks(_, own):
        return [own, {".experts": checksums(experts[3:], 3)}]

    monkeypatch.setattr(WorkerModel, "from_all_ranks", from_all_ranks)
    watch = watch_of(model, rebalances=True)
    model.experts.copy_(experts[[4, 0, 0]])
    watch.sample()
    assert watch.check()[:3] == (0, "", True)
    model.experts[1, 50, 3] += 1
    assert watch.check()[:2] == (1, ".experts")


def test_a_layer_that_takes_turns_in_a_device_buffer_is_read_from_its_copy(monkeypatch):
    model = layers()
    offloader = SimpleNamespace(_param=model[0].weight, _cpu_storage=model[0].weight.data.clone())
    modules = [SimpleNamespace(_param_offloaders={"weight": offloader})]
    prefetching = SimpleNamespace(module_offloaders=modules)
    monkeypatch.setattr(model_tensors, "get_offloader", lambda: prefetching)
    watch = watch_of(model)
    model[0].weight.data.zero_()
    assert watch.check().changes == 0
    offloader._cpu_storage.zero_()
    assert watch.check().changes == 1
