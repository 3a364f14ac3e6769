"""Real processes that form a torch.distributed world on this host's loopback interface."""

import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist


class Cases:
    """Functions of a device, as the work of one world: starting its processes is the slow part."""

    def __init__(self):
        self._functions = []

    def add(self, function):
        self._functions.append(function)
        return function

    def tests(self):
        """Two tests for a module to name, which run the cases in worlds on the CPU and on one GPU."""

        @pytest.mark.parametrize("size", [1, 2, 3, 4])
        def on_the_cpu(tmp_path, size):
            run_world(tmp_path, size, self)

        @pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2)])
        def on_one_gpu(tmp_path, gpu, backend, size):
            run_world(tmp_path, size, self, device=gpu, backend=backend)

        return on_the_cpu, on_one_gpu

    def __call__(self, device):
        assert self._functions
        for function in self._functions:
            torch.manual_seed(0)  # so no case's data depends on the cases before it
            function(device)
        dist.barrier()


def place():
    return dist.get_rank(), dist.get_world_size()


def can_capture(device):
    return device.type == "cpu" or dist.get_backend() == "nccl"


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
