"""Captures runs of launches as CUDA graphs, which spares the host most of its time in a step."""

import gc

import torch

from moeray.kernels.replays import Work


def capture(work: Work) -> Work:
    """Record the launches of `work` without running them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        gc.disable()  # collecting a pinned buffer waits for the device, which a capture forbids
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            gc.enable()
            graph.capture_end()
    return graph.replay
