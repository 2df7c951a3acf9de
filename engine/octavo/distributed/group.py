"""The collectives between the ranks' devices: NCCL on GPUs, gloo on CPUs.

The backend is built directly. So torch.distributed's default group stays the application's, and
one process can hold several engines.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from octavo.guest import default_environment

_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RUNTIME_CONNECT": "0",  # or buffers would be made after the pool has taken the memory
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # or a thread would keep reading the store's file
}


class Group:
    """On a GPU its collectives are kernels of the current stream, which a graph can capture."""

    def __init__(self, store_path: str, rank: int, num_ranks: int, device: torch.device) -> None:
        """Once every rank has built its own, `store_path` may be deleted."""
        self._num_ranks = num_ranks
        store = dist.FileStore(store_path, num_ranks)
        self._summing, self._gathering = dist.AllreduceOptions(), AllgatherOptions()
        self._from_rank_0 = dist.BroadcastOptions()
        for options in (self._summing, self._gathering, self._from_rank_0):
            options.asyncOp = False  # type: ignore[attr-defined]
        with default_environment(_NCCL_SETTINGS if device.type == "cuda" else {}):
            self._backend: Any = _open_backend(store, rank, num_ranks, device)
            # NCCL connects in its first collective.
            self.all_reduce(torch.zeros(1, device=device)).item()
        store.set_timeout(timedelta(seconds=1))  # how long a late reader looks for the file

    def all_reduce(self, part: Tensor, residual: Tensor | None = None) -> Tensor:
        """The sum of every rank's `part`, added into `residual` if given. All get the same bits."""
        _finish(self._backend.allreduce([part], self._summing))
        return part if residual is None else residual.add_(part)

    def all_gather(self, part: Tensor) -> tuple[Tensor, ...]:
        parts = part.new_empty(self._num_ranks * len(part), *part.shape[1:])
        chunks = parts.chunk(self._num_ranks)
        if hasattr(self._backend, "_allgather_base"):  # it is private, and saves a copy
            _finish(self._backend._allgather_base(parts, part, self._gathering))
        else:
            _finish(self._backend.allgather([list(chunks)], [part], self._gathering))
        return chunks

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with rank 0's."""
        _finish(self._backend.broadcast([tensor], self._from_rank_0))

    def abort(self) -> None:
        """End the collectives in flight. NCCL returns once no graph holds one of them."""
        backend, self._backend = self._backend, None
        backend.abort()


def _open_backend(store: dist.Store, rank: int, num_ranks: int, device: torch.device) -> Any:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        return dist.ProcessGroupNCCL(store, rank, num_ranks, dist.ProcessGroupNCCL.Options())
    gloo: Any = dist.ProcessGroupGloo
    if not hasattr(getattr(gloo, "_Options", None), "_devices"):
        # Unlike these private names, the variable yields to an interface that the user has set.
        with default_environment({"GLOO_SOCKET_IFNAME": "lo"}):
            return gloo(store, rank, num_ranks)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    return gloo(store, rank, num_ranks, options)


def _finish(work: dist.Work | None) -> None:
    if work is not None:  # NCCL leaves the order to the stream
        work.wait()
