"""The parts of the overrides that need no rank, and the private names of torch that they rest on."""

import inspect

import pytest
import torch
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from stallscope.tracer import overrides
from stallscope.tracer.overrides import copies, groups, process
from stallscope.tracer.overrides.effects import EffectLog
from stallscope.tracer.probes.methods import replace_method


def test_settings_that_need_no_patch_leave_torch_alone():
    owners = (DataLoader, DistributedDataParallel, torch.Tensor, distributed_c10d)
    before = [dict(vars(owner)) for owner in owners]
    overrides.install({}, {})
    overrides.install({"args.lr": 1, "env.MODE": "a", "loader.data": "real", "storage.cache": "cold"}, {})
    assert [dict(vars(owner)) for owner in owners] == before


def test_an_override_that_fails_turns_itself_off_and_says_so(monkeypatch, capfd):
    monkeypatch.delattr(distributed_c10d, "_new_process_group_helper")
    effects = {}
    overrides.install({"network.bandwidth": "1Gbit"}, effects)
    assert not effects["network.bandwidth"]["applied"]
    assert "AttributeError" in effects["network.bandwidth"]["note"]
    assert "network.bandwidth has no effect" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("args", "kwargs", "passed"),
    [
        (("cuda",), {}, (("cuda",), {"non_blocking": True})),
        ((0,), {"non_blocking": False}, ((0,), {"non_blocking": True})),
        (("cuda:1", torch.half, False, False), {}, (("cuda:1", torch.half, True, False), {})),
        ((), {"device": torch.device("cuda")}, ((), {"device": torch.device("cuda"), "non_blocking": True})),
        (("cpu",), {}, (("cpu",), {})),
        ((torch.half,), {}, ((torch.half,), {})),
    ],
)
def test_non_blocking_is_set_on_copies_to_a_gpu_alone(args, kwargs, passed):
    """The copy itself is a stand-in: this shows only which arguments it is given."""
    effects = {}
    log = EffectLog({"memory.non_blocking": True}, effects)
    to = copies.overridden(log, lambda tensor, *args, **kwargs: (args, kwargs), copies.goes_to_gpu)
    assert to(torch.zeros(1), *args, **kwargs) == passed
    assert bool(effects) == (passed != (args, kwargs))


def test_the_override_of_copies_leaves_lazy_modules_working(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    restorers = []
    monkeypatch.setattr(copies, "replace_method", lambda *args: restorers.append(replace_method(*args)))
    overrides.install({"memory.non_blocking": True}, {})
    try:
        assert torch.nn.LazyLinear(2).to(torch.double)(torch.ones(3).to(torch.double)).dtype == torch.double
    finally:
        assert len([restore() for restore in restorers]) == 2


def test_a_cap_leaves_nccl_its_fast_paths_only_within_one_of_several_nodes():
    within_node = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    between_nodes = groups.sockets_only("1Gbit", nodes=2)
    assert between_nodes["NCCL_IB_DISABLE"] == "1" and between_nodes["NCCL_NET"] == "Socket"
    assert within_node.keys().isdisjoint(between_nodes)
    assert groups.sockets_only("1Gbit", nodes=1) == between_nodes | within_node


def test_cores_are_split_into_equal_shares():
    assert [process.share_of(list(range(7)), rank, 3) for rank in range(3)] == [[0, 1], [2, 3], [4, 5]]
    assert [process.share_of([4, 5], rank, 4) for rank in range(4)] == [[4], [5], [4], [5]]


def test_torch_still_has_the_private_names_that_overrides_use():
    iterator = DataLoader(range(6), batch_size=3)._get_iterator()
    assert iterator._pin_memory is False
    assert iterator._dataset_fetcher.fetch(iterator._next_index()).tolist() == [0, 1, 2]
    tensor = torch.zeros(1)
    assert tensor._version + 1 == tensor.add_(1)._version
    assert "_new_process_group_helper(" in inspect.getsource(distributed_c10d.init_process_group)
    assert "comm_hook_type" in inspect.signature(DistributedDataParallel._register_builtin_comm_hook).parameters
    assert "_use_python_reducer" in inspect.getsource(DistributedDataParallel.__init__)
    registering = inspect.getsource(DistributedDataParallel.register_comm_hook)
    assert all(name in registering for name in ("_check_comm_hook", "_set_comm_hook_name", "_comm_hooks.append"))
