"""A call or a command line that release 0.1.0 took is still taken, and means the same."""

import ast
import json

import pytest

from narrowgauge import cli
from narrowgauge.bench import runner
from narrowgauge.cli import selftest
from support import released

pytestmark = released.needs_fixtures


def load(name):
    return json.loads((released.RELEASED / name).read_text())


def promises(signature):
    """What callers may rely on, and the parameters that they must give."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    by_position, by_keyword = arguments.posonlyargs + arguments.args, arguments.args + arguments.kwonlyargs
    defaults = (
        [None] * (len(by_position) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    )
    pairs = list(zip(by_position + arguments.kwonlyargs, defaults, strict=True))
    promised = {f"argument {place} is {each.arg}" for place, each in enumerate(by_position)}
    promised |= {f"{each.arg} is a keyword" for each in by_keyword}
    promised |= {f"{each.arg} defaults to {ast.unparse(default)}" for each, default in pairs if default}
    promised |= {f"takes {rest}" for rest in ("vararg", "kwarg") if getattr(arguments, rest)}
    return promised, {each.arg for each, default in pairs if default is None}


def breaks(old, new):
    if not (old.startswith("(") and new.startswith("(")):
        return [] if old == new else [f"was {old}, and is {new}"]
    (promised, required), (kept, now_required) = promises(old), promises(new)
    return [f"no longer: {lost}" for lost in promised - kept] + [
        f"requires {name}" for name in now_required - required
    ]


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, *, c=None, d=2)", True),
        ("(a=0, b=1, c=None)", True),
        ("(x, b=1, *, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, d=2, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("(a, b=1)", False),
        ("attribute", False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    assert (not breaks("(a, b=1, *, c=None)", new)) == compatible


@pytest.mark.parametrize("module", released.MODULES)
def test_signatures(module):
    old = {
        key.partition(":")[2]: what
        for key, what in load("names.json").items()
        if key.startswith(f"{module}:")
    }
    new = released.describe_module(module)
    assert old
    assert not {name: found for name in old if (found := breaks(old[name], new.get(name, "missing")))}


def test_flags():
    old, new = load("flags.json"), released.describe_commands()
    assert not old.keys() - new.keys()
    for flag, was in old.items():
        now = new[flag]
        assert now["choices"] is None or set(was["choices"] or [None]) <= set(now["choices"]), flag
        assert now["required"] <= was["required"], flag
        assert all(now[fact] == was[fact] for fact in ("action", "nargs", "default", "const")), (
            flag,
            was,
            now,
        )
    commands = {flag.rpartition(" ")[0] for flag in old}
    added = new.keys() - old.keys()
    assert not [flag for flag in added if new[flag]["required"] and flag.rpartition(" ")[0] in commands]


def test_the_words_that_flags_take(monkeypatch, capsys):
    def interrupt(*args):
        raise KeyboardInterrupt

    # Each is the first step after the command line has been accepted.
    monkeypatch.setattr(runner, "measure_roofline", interrupt)
    monkeypatch.setattr(selftest, "Workers", interrupt)
    for flag, words in load("flag_values.json").items():
        for word in words:
            assert cli.main([*flag.split(), word, "--device", "cpu"]) == 130, capsys.readouterr().err
