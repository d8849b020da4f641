"""What only the CPU has to show: its levels of instructions, torch's threads, and how it scales."""

import pytest
import torch

import nullskip as ns
from front_end import assert_same, in_blocks, integers, pruned, scattered
from processes import output_of, run_python

LEVELS = ["portable", "avx2", "avx512"]
OWN_LEVELS = LEVELS[: LEVELS.index(ns.backends()["cpu"].version) + 1]

EVERY_PATTERN = """
import torch, nullskip as ns
torch.manual_seed(0)
dense = torch.randint(-3, 4, (512, 512)).float()
cases = [ns.prune(dense, *form) for form in (("2:4",), ("block:32", 0.5), ("unstructured", 0.7))]
weights = [(ns.pack(case), case) for case in cases] + [(ns.pack((cases[2], cases[2])), cases[2] @ cases[2])]
x = torch.randint(-1, 2, (40, 512)).float()
expected = [(x @ case.T).tolist() for _, case in weights]

def check():
    for (w, _), y in zip(weights, expected):
        assert ns.linear(x, w).tolist() == y and ns.linear(x[:1], w).tolist() == y[:1]
"""


@pytest.mark.parametrize("level", OWN_LEVELS[:-1])
def test_a_variable_caps_the_level(level):
    code = """
check()
print(ns.backends()["cpu"].version)
for w, _ in weights[:3]:
    print(*(row.kernel.split(".")[1] for row in ns.explain(x, w).candidates if row.refusal is None))
"""
    version, *runnable = output_of(EVERY_PATTERN + code, NULLSKIP_CPU_CAPABILITY=level).split()
    assert version == level
    assert set(runnable) == {"cpu", *LEVELS[: LEVELS.index(level) + 1]}


def test_an_unknown_cap_is_refused():
    code = """
from nullskip.cli import main
print(*(main(command.split()) for command in ("info", "tune --shape 64x64", "bench 2:4 --device cuda")))
"""
    result = run_python(code + EVERY_PATTERN + "check()", NULLSKIP_CPU_CAPABILITY="sse")
    refusal = "cpu: NULLSKIP_CPU_CAPABILITY is 'sse', but must be portable, avx2 or avx512"
    assert result.stdout.split() == ["2"] * 3
    assert result.stderr.count(f"nullskip: {refusal}") == 3
    assert f"ValueError: {refusal}" in result.stderr


def test_a_child_works_after_its_parent_has_used_threads():
    code = """
import os, signal
torch.set_num_threads(2)
check()
if os.fork() == 0:
    signal.alarm(60)
    check()
    os._exit(0)
print(os.wait()[1])
"""
    assert output_of(EVERY_PATTERN + code, OMP_NUM_THREADS=None) == "0\n"


def test_torch_sets_the_number_of_threads():
    x, w, before = integers(256, 1024), ns.pack(pruned(1024, 1024)), torch.get_num_threads()
    results, workspaces = [], []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(ns.linear(x, w))
            workspaces.append(ns.explain(x, w).workspace_bytes)
    finally:
        torch.set_num_threads(before)
    assert_same(*results)
    assert workspaces[1] > workspaces[0] > 0  # each thread has its own, though tiles may narrow


@pytest.mark.parametrize("make", [pruned, in_blocks, scattered])
def test_ten_times_the_size_takes_ten_times_the_bytes_and_no_more_workspace(make):
    dense = make(1024, 2048)
    small, large = ns.pack(dense), ns.pack(dense.repeat(10, 1))
    assert large.nbytes <= 10.01 * small.nbytes
    x = integers(3840, 2048)
    workspace = ns.explain(x[:384], small).workspace_bytes
    assert ns.explain(x, large).workspace_bytes <= max(workspace, torch.get_num_threads() << 20)
    assert_same(ns.linear(x[:20], large), (x[:20] @ dense.T).repeat(1, 10))
