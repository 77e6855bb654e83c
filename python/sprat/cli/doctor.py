"""`sprat doctor`: what sprat runs on here, and whether each installed host can use it."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from importlib import metadata
from typing import Any

import sprat
from sprat.cli import serve, terminal
from sprat.errors import Error

#: For each host: a program that fails unless sprat plugs into it. Each runs in a process of its
#: own, since importing a host changes the process and may crash it.
_CHECKS = {
    "transformers": "import sprat.hosts.transformers",
    "sglang": "import sprat.hosts.sglang as plugin; plugin.check_registration()",
}


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "check the CPU, the GPU and each installed host"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(command=_doctor)


def _doctor(options: argparse.Namespace) -> None:
    hosts = {name: _host(name) for name in _CHECKS}
    report = {"sprat": sprat.__version__, **_devices(), "hosts": hosts}
    terminal.write((json.dumps(report, indent=2) if options.json else _as_text(report)) + "\n")
    if failed := [name for name, host in hosts.items() if host and not host["registers"]]:
        raise Error(f"the plugin does not register with {' or '.join(failed)}")


def _devices() -> dict[str, Any]:
    import torch

    from sprat import _core

    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu: dict[str, Any] = {"name": torch.cuda.get_device_name(index), "path": None}
        try:
            gpu["path"] = sprat.kernel_path(f"cuda:{index}")
        except Error as error:
            gpu["problem"] = str(error)
        gpus.append(gpu)
    return {
        "torch": str(torch.__version__),
        "cpu_path": sprat.kernel_path("cpu"),
        "built_with_cuda": _core.built_with_cuda(),
        "gpus": gpus,
    }


def _check_of(host: str) -> str:
    can_serve = host == "transformers" and not serve.missing_packages()
    return _CHECKS[host] + "; import sprat.cli.serving" * can_serve


def _host(name: str) -> dict[str, Any] | None:
    """None if it is not installed."""
    version = next((found.version for found in metadata.distributions(name=name)), None)
    # SGLang's CPU build and its forks are other distributions of the same package.
    for other in () if version else metadata.packages_distributions().get(name, ()):
        version = metadata.version(other)
    if version is None:
        return None
    # Python would look for modules in the current folder first, which may be a model's.
    program = f"import sys; sys.path = [path for path in sys.path if path]; {_check_of(name)}"
    check = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    host = {"version": version, "registers": check.returncode == 0}
    if check.returncode:
        last_words = check.stderr.strip().splitlines() or [f"exit status {check.returncode}"]
        host["problem"] = last_words[-1].removeprefix("sprat.Error: ")
    return host


def _as_text(report: dict[str, Any]) -> str:
    build = "with" if report["built_with_cuda"] else "without"
    rows = [
        ("sprat", f"{report['sprat']}, built {build} CUDA, on torch {report['torch']}"),
        ("CPU", f"{report['cpu_path']} kernels"),
    ]
    for index, gpu in enumerate(report["gpus"]):
        state = gpu.get("problem") or f"{gpu['path']} kernels"
        rows.append((f"GPU {index}", f"{gpu['name']}: {state}"))
    if not report["gpus"]:
        rows.append(("GPU", "none that torch finds"))
    for name, host in report["hosts"].items():
        if host is None:
            rows.append((name, "not installed"))
        else:
            state = "ready" if host["registers"] else f"FAILED: {host['problem']}"
            rows.append((name, f"{host['version']}, {state}"))
    return "\n".join(f"{label:<14}{text}" for label, text in rows)
