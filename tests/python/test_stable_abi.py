"""The adapter declares torch's C functions itself. Those declarations must match the installed torch's headers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

SOURCES = Path(__file__).parents[2] / "src"

PREAMBLE = """
#include <type_traits>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#include <torch/csrc/stable/c/shim.h>
#include "torch/stable_abi.h"
using nullskip::torch::StableAbi;
static_assert(std::is_same_v<nullskip::torch::StackValue, StableIValue>);
static_assert(nullskip::torch::kAbiVersion == TORCH_VERSION_2_10_0);
"""


def test_the_declarations_match_torch_s_headers():
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("needs a C++ compiler")
    members = (SOURCES / "torch/stable_abi.h").read_text().partition("struct StableAbi {")[2]
    functions = re.findall(r"^  std::int32_t \(\*(\w+)\)", members, re.MULTILINE)
    assert "torch_library_impl" in functions
    checks = [f"static_assert(std::is_same_v<decltype(StableAbi::{name}), decltype(&{name})>);" for name in functions]
    includes = [f"-I{SOURCES}", f"-I{Path(torch.__file__).with_name('include')}"]
    command = [compiler, "-std=c++17", "-fsyntax-only", "-DUSE_CUDA", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input=PREAMBLE + "\n".join(checks), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
