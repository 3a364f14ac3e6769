"""Graphs and streams. On the CPU each does nothing, so the same tests run there."""

import contextlib

import torch


def captured(device, work):
    """Returns a function that does the work again: on a GPU, by replaying a graph."""
    if device.type == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def stall(device, milliseconds=5):
    """Holds up the current stream, so that what is launched next runs back to back and not at the host's pace."""
    if device.type == "cuda":
        torch.cuda._sleep(milliseconds * 2_000_000)


def new_stream(device):
    """A context whose work is not ordered with any other stream's."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()
