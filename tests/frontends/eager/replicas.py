"""One of two processes that train with DistributedDataParallel, each on data of its own."""

import sys

import numpy as np
import torch

import eightfold as ef
from tests.frontends.eager.networks import IMAGES, in_torch, made, residual, state_of, train

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
nn = in_torch()
feeds = {"image": IMAGES[rank::2] * (1 + 9 * rank)}
qat = ef.prepare_qat(made(nn, residual)[0], feeds, effort=("default", "fast")[rank])
start = state_of(qat)["eightfold_ranges"]
train(nn, torch.nn.parallel.DistributedDataParallel(qat), feeds, rate=1e-3)
np.savez(f"{folder}/{rank}.npz", start=start, **state_of(qat))
torch.distributed.destroy_process_group()
