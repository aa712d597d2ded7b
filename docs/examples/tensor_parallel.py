"""An MLP sharded over the processes that torchrun starts, on their GPUs if there are any."""

import torch
from torch import distributed, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qcompile

device = "cuda" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = distributed.init_device_mesh(device, (distributed.get_world_size(),))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(device)
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
model = torch.compile(model, backend="qcompile", options={"weights": "int4"})

with torch.no_grad():
    model(torch.randn(8, 512, device=device)).sum().item()
if distributed.get_rank() == 0:
    print(qcompile.report(model))
distributed.destroy_process_group()
