"""Takes the rows that each replica has read to the ranks that will train on them."""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..config.recipe import Train
from ..model.batch import Batch
from ..model.documents import attention_costs
from ..parallel.collectives import wait
from ..parallel.dealing import deal
from ..parallel.mesh import Mesh
from .spec import ModelSpec
from .stage import MicroBatches


def distribute(tensors: list[Tensor] | None, mesh: Mesh, spec: ModelSpec, train: Train, reverse: bool) -> MicroBatches:
    """Deal the replicas' rows [R, 3, T] by their attention cost, and give every rank its replica's micro-batches.

    Only a replica's first rank brings any. Rows that come with a second tensor, their stored states,
    stay where they were read, since those are thousands of times larger.
    """
    if tensors is None:
        empty, count = partial(torch.empty, device=mesh.device), train.global_batch // mesh.data.size
        tensors = [empty(count, 3, spec.seq_len, dtype=torch.int32)]
        if spec.stored_dim:
            tensors.append(empty(count, spec.seq_len, spec.stored_dim, dtype=torch.float16))
    if mesh.leads_replica and mesh.data.size > 1 and len(tensors) == 1:
        everyones = wait(mesh.data.start_all_gather(tensors[0]))
        costs = attention_costs(Batch.unpack(everyones)).cpu().numpy().astype(np.float64)
        tensors = [everyones[deal(costs, mesh.data.size)[mesh.data.rank].tolist()]]
    for tensor in tensors if dist.get_world_size(mesh.replica_group) > 1 else ():
        dist.broadcast(tensor, group=mesh.replica_group, group_src=0)
    rows, *states = tensors
    tensors = [Batch.unpack(rows).flipped().pack() if reverse else rows]
    tensors += [each.to(spec.dtype).view(torch.uint8) for each in states]
    return list(zip(*(tensor.split(train.micro_batch) for tensor in tensors), strict=True))
