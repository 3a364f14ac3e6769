"""Real processes that form a torch.distributed world on this host's loopback interface."""

import datetime
import multiprocessing
import os

import torch
import torch.distributed as dist


def run_world(folder, size, work, *, device="cpu", backend="gloo", timeout=120):
    """Calls work(device) on each rank, and raises the first failure with its traceback."""
    # Ranks are forked from a server that has imported these once, and has no threads and no CUDA context.
    multiprocessing.set_forkserver_preload(["torch", "narrowgauge.parallel", "pytest"])
    arguments = (folder / "rendezvous", size, work, str(device), backend, timeout)
    torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="forkserver")


def run_rank(rank, rendezvous, size, work, device, backend, timeout):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)  # so every rank makes the same data
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, rendezvous.as_uri(), limit, size, rank)
    work(torch.device(device))
    dist.destroy_process_group()
