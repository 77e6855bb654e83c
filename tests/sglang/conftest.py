"""Tests on the real SGLang, which `make test-sglang` installs and runs on the CPU.

With a whole installation of SGLang and a GPU, run `SPRAT_TEST_GPU=1 pytest tests/sglang` instead.
"""

import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent

sys.path.append(str(_HERE.parent / "python"))
os.environ |= {
    "SGLANG_HOST_IP": "127.0.0.1",  # Or SGLang looks for its address on the network.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}

if os.environ.get("SPRAT_TEST_GPU"):
    collect_ignore = ["test_engine.py", "test_models.py"]
else:
    collect_ignore = ["test_gpu.py"]
    sys.path.append(stand_ins := str(_HERE / "stand_ins"))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), stand_ins])),
        "CUDA_VISIBLE_DEVICES": "",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_NCCL_SO_PATH": "none",  # With PyPI's torch, it would try NCCL between CPU ranks.
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_WAIT_POLICY": "passive",
    }
