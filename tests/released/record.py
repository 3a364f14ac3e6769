"""Writes this folder's fixtures. Run it with the released package, and tests/python, on PYTHONPATH."""

import contextlib
import json

import torch

from narrowgauge import cli
from narrowgauge.bench.models import PRESETS
from narrowgauge.bench.operands import SCHEMES
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.suites import SUITES, grouped, request
from narrowgauge.selftest.parts import PARTS
from support import released

# The shape is one for which the release had times on record.
BENCH = (
    "bench --device cpu --suite moe,dense,quantize --format fp8,int4 --shape 7168x2048 --tokens 1 --runs 1 "
    "--all-plans --peers torch-bf16,deepgemm --json bench.json"
)


def save(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    with open(name, "w") as file:
        file.write(f"{{\n{lines}\n}}\n")


def record_state_dicts():
    torch.manual_seed(1)
    with released.lone_rank():
        cases = {
            name: {
                "state": module.state_dict(),
                "inputs": inputs,
                "output": module(*inputs),
                "attributes": {key: value for key, value in vars(module).items() if not key.startswith("_")},
            }
            for name, (module, inputs) in released.make_modules().items()
        }
    torch.save(cases, "state_dicts.pt")


def main():
    modules = {module: released.describe_module(module) for module in released.MODULES}
    save(
        "names.json",
        {f"{module}:{name}": what for module in modules for name, what in modules[module].items()},
    )
    save("flags.json", released.describe_commands())
    words = {
        "bench --suite": ["all", *SUITES],
        "bench --format": request.FORMATS,
        "bench --scheme": SCHEMES,
        "bench --suite masked --counts": grouped.COUNTS,
        "bench --model": PRESETS,
        "bench --peers": ["none", *PEERS],
        "selftest --part": PARTS,
    }
    save("flag_values.json", {flag: list(values) for flag, values in words.items()})
    record_state_dicts()
    with open("bench.txt", "w") as printed, contextlib.redirect_stdout(printed):
        assert cli.main(BENCH.split()) == 0


if __name__ == "__main__":
    with contextlib.chdir(released.RELEASED):
        main()
