"""What a script may do with tensors must still work while their methods are watched."""

import copy
import pickle

import torch
from stand_in import Gpu

import stallscope

gpu = Gpu().attach()
gpu.set_device(0)
gpu.tensors_on = 0


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        seen.append(func)
        return super().__torch_function__(func, types, args, kwargs)


def convert(rows):
    return rows.clone().copy_(rows.to(torch.float64).cpu()) * 2


for _ in range(3):  # the start-up probe watches in the first step, and the copy probe from the second
    seen = []
    torch.nn.LazyLinear(2).to("cpu", torch.float64)
    assert type(torch.ones(1).as_subclass(Tagged).to(torch.float64)) is Tagged
    assert torch._C.TensorBase.to in seen
    assert (bool(torch.zeros(())), int(torch.ones(())), f"{torch.ones(()):.1f}") == (False, 1, "1.0")
    assert pickle.loads(pickle.dumps(copy.deepcopy(torch.ones(2)))).tolist() == [1, 1]
    assert torch.ones(1).to(device="meta", non_blocking=True).is_meta
    torch.compiler.reset()
    assert torch.compile(convert, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    stallscope.step()
