"""Running out of memory is a `sprat.Error`, after which the process works as before."""

import pytest

from support import run_python

#: Raises the cap on the address space a step at a time, so that each allocation fails in turn.
SCRIPT = """
import resource, torch, sprat

matrix, x = torch.randn(4096, 4096), torch.randn(2, 4096)
ids, weights = torch.tensor([[0], [0]]), torch.ones(2, 1)

def work():
    weight = sprat.quantize(matrix, "int8-g32")
    linear, moe = sprat.Linear(weight), sprat.Moe(gate=[weight], up=[weight], down=[weight])
    return moe(linear(x), ids, weights) + weight.dequantize()[:2]

expected, failures = work(), set()
_, hard = resource.getrlimit(resource.RLIMIT_AS)
for megabytes in range(8, 1024, 12):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
    try:
        assert torch.equal(work(), expected)
        break
    except sprat.Error as error:
        assert "memory" in str(error), error
        failures.add(str(error))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
assert torch.equal(work(), expected)
print(len(failures))
"""


@pytest.mark.rss
@pytest.mark.slow
def test_on_the_host():
    # glibc would otherwise keep freed memory, and serve the next attempt from it.
    result = run_python("-c", SCRIPT, MALLOC_MMAP_THRESHOLD_="131072")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 3
