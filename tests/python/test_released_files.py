"""What release 0.1.0 saved or printed still serves: state dicts, a benchmark's file, and the CPU's plans."""

import json
import re

import pytest
import torch

import narrowgauge as ng
from narrowgauge import cli
from support import released

pytestmark = released.needs_fixtures

BENCH = released.RELEASED / "bench.json"
INSTRUCTION_SETS = {
    "DEFAULT": ["portable"],
    "AVX2": ["portable", "avx2"],
    "AVX512": ["portable", "avx2", "avx512"],
}


def worst_row_error(actual, expected):
    return ((actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).max()


def test_state_dicts_load_and_give_their_outputs():
    cases = torch.load(released.RELEASED / "state_dicts.pt", weights_only=True)
    torch.manual_seed(0)
    with released.lone_rank():
        modules = released.make_modules()
        assert modules.keys() == cases.keys()
        for name, case in cases.items():
            module = modules[name][0]
            for (
                buffer
            ) in module.state_dict().values():  # the modules share weights, which an earlier case loaded
                buffer.zero_()
            module.load_state_dict(case["state"])
            assert {key: getattr(module, key) for key in case["attributes"]} == case["attributes"], name
            output, saved = module(*case["inputs"]), module.state_dict()
            assert (output.dtype, output.shape) == (case["output"].dtype, case["output"].shape), name
            # Another instruction set sums in another order, which may move a hidden value to the next code.
            assert worst_row_error(output, case["output"]) < 0.02, name
            assert all(
                torch.equal(saved[key].float(), kept.float()) for key, kept in case["state"].items()
            ), name


def leaves(tree, path=()):
    if not (tree and isinstance(tree, (dict, list))):
        return {(path, json.dumps(tree))}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {leaf for key, branch in branches for leaf in leaves(branch, (*path, key))}


def test_a_benchmark_file_opens_whole(capsys):
    assert cli.main(["bench", "--load", str(BENCH), "--json"]) == 0
    assert not leaves(json.loads(BENCH.read_text())) - leaves(json.loads(capsys.readouterr().out))


def test_a_benchmark_file_prints_its_figures(capsys):
    def figures(text):
        return [re.findall(r"\d+(?:\.\d+)?", line) for line in text.splitlines()]

    assert cli.main(["bench", "--load", str(BENCH)]) == 0
    printed = figures(capsys.readouterr().out)
    for row in figures((released.RELEASED / "bench.txt").read_text()):
        assert any(set(row) <= set(line) for line in printed), row


def test_a_benchmark_file_plots(tmp_path):
    assert cli.main(["bench", "--load", str(BENCH), "--plot", str(tmp_path / "bench.svg")]) == 0
    drawn = (tmp_path / "bench.svg").read_text()
    assert "torch-bf16" in drawn
    assert all(
        f"{cell['suite']}, {cell['variant']}" in drawn for cell in json.loads(BENCH.read_text())["cells"]
    )


@pytest.mark.parametrize("call", [ng.linear, ng.moe, ng.masked_moe])
def test_each_cpu_plan_name_selects_a_plan_of_its_own(call):
    torch.manual_seed(0)
    x = torch.randn(4, 32).bfloat16()
    experts = ng.Experts(*(ng.quantize(torch.randn(1, rows, 32), ng.PER_ROW) for rows in (64, 32)))
    arguments = {
        ng.linear: (x, ng.quantize(torch.randn(8, 32), ng.PER_ROW)),
        ng.moe: (x, experts, torch.ones(4, 1), torch.zeros(4, 1, dtype=torch.int32)),
        ng.masked_moe: (x[None], experts, torch.tensor([4])),
    }[call]
    usable = INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), ["portable"])
    names = [f"cpu {instructions}{passes}" for instructions in usable for passes in ("", " short-passes")]
    selected = set()
    for name in names:
        options = ng.Options(plan=name)
        selected.add(ng.plans(call, *arguments, options=options)[0])
        assert worst_row_error(call(*arguments, options=options), call(*arguments)) < 0.02, name
    assert len(selected) == len(names)
