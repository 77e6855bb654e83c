"""Layers beside torch's threads. A script has a process to itself, whose history it controls."""

import pytest
import torch

import sprat
from support import randn, random_matrix, run_python

OTHER_THREADS = """
import os, threading, torch, sprat

torch.set_num_threads(1)
matrix, x = torch.randn(512, 1024), torch.randn(64, 1024)
weight = sprat.quantize(matrix, "int4-g128")
layer = sprat.Linear(weight)

def count_new_threads(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    print(len(set(os.listdir("/proc/self/task")) - before))

for call in lambda: layer(x), lambda: sprat.Linear(weight), lambda: sprat.quantize(matrix, "mxfp4"):
    thread = threading.Thread(target=count_new_threads, args=[call])
    thread.start()
    thread.join()
"""

FORKS = """
import os, signal, sys, torch, sprat

torch.set_num_threads(2)
matrix, x = torch.randn(512, 1024), torch.randn(64, 1024)
matrix += matrix

def run_in_a_child():
    if os.fork() == 0:
        signal.alarm(60)
        sprat.Linear(sprat.quantize(matrix, "int4-g128"))(x)
        os._exit(0)
    print("sprat._core" in sys.modules, os.wait()[1], flush=True)

run_in_a_child()
import sprat._core
run_in_a_child()
"""


def test_other_threads_keep_to_the_thread_count_of_torch():
    result = run_python("-c", OTHER_THREADS)
    assert result.stdout.split() == ["0", "0", "0"], result.stderr


def test_a_forked_child_may_be_the_first_to_load_or_use_the_extension():
    result = run_python("-c", FORKS)
    assert result.stdout.splitlines() == ["False 0", "True 0"], result.stderr


def test_all_threads_flush_denormals_when_the_caller_does():
    layer = sprat.Linear(sprat.quantize(random_matrix(1024, 1024, 1) * 1e-20, "int4-g128"))
    x = randn(4, 1024).float() * 1e-20
    unflushed = layer(x)
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("torch cannot flush denormals on this processor")
        torch.set_num_threads(1)
        alone = layer(x)
        torch.set_num_threads(2)
        shared = [layer(x) for _ in range(20)]
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(2)
    assert not torch.equal(alone, unflushed)
    assert all(torch.equal(y, alone) for y in shared)
    assert torch.equal(layer(x), unflushed)
