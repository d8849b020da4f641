"""`quantize`, against its definition."""

import math
from itertools import cycle, product

import pytest
import torch

import nullskip as ns
from kernel_cases import DTYPES, E4M3, INT8, LAYOUTS, around, laid_out, quantized

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check_quantize(x, reference_device=None):
    device = reference_device or x.device
    for dtype in (INT8, E4M3):
        codes, scale = ns.quantize(x, dtype)
        assert (codes.shape, codes.dtype, scale.shape, scale.dtype) == (x.shape, dtype, x.shape[:-1], torch.float32)
        right_codes, right_scale = quantized(x.to(device), dtype)
        finite = right_scale.isfinite()
        where = (x.shape, x.stride(), x.dtype, dtype)
        assert torch.equal(scale.to(device).isfinite(), finite), where
        assert torch.equal(scale.to(device)[finite], right_scale[finite]), where
        assert torch.equal(codes.to(device).float()[finite], right_codes.float()[finite]), where


def tokens_of_many_sizes(count, width, dtype, device):
    return (torch.randn(count, width, device=device) * 8 ** (4 * torch.rand(count, 1, device=device) - 2)).to(dtype)


@each_dtype
def test_quantize_at_every_width(device, dtype):
    """Some tokens have their largest magnitude at either end, where a ragged loop would miss it."""
    for width in [*around(2, 8, 16, 32, 128, 256, 1024, 2048, 4096, 8192, 16_384), 1280, 5120, 20_000, 32_768, 32_776]:
        x = tokens_of_many_sizes(11, width, dtype, device)
        x[0, 0], x[1, -1], x[-1, -1] = 1000, -1000, 2000
        check_quantize(x)


@each_dtype
def test_quantize_takes_any_strides_and_shape(device, dtype):
    for shape, layout in product([(1, 64), (70, 200), (5, 4099)], [*LAYOUTS, "expanded", "padded.T"]):
        check_quantize(laid_out(tokens_of_many_sizes(*shape, dtype, device), layout))
    x = tokens_of_many_sizes(70_000, 24, dtype, device)
    for view in (x, x[0], x[:0], x[:, :0], x[:60].view(3, 20, 24), x[:60].view(3, 20, 24).permute(2, 0, 1)):
        check_quantize(view)


@each_dtype
def test_quantize_on_special_values(device, dtype):
    info = torch.finfo(dtype)
    for width in (7, 256, 9000):
        x = torch.randn(12, width, device=device)
        x[0, -1], x[2, 0], x[4, width // 2] = math.nan, math.inf, -math.inf
        x[5], x[6], x[7, 1] = 0, -0.0, -info.max
        x[8] *= info.tiny / 4  # subnormal
        x[9] *= 2.0**-103  # under the least scale, but not so far that the codes are all zero
        x[10] = torch.arange(width, device=device) % 254 - 126.5  # ties, given the next
        x[10, -1] = 127
        check_quantize(x.to(dtype))


def test_e4m3_ties_go_to_the_even_code(device):
    """Halfway between each two codes, subnormal ones included, and just to either side."""
    values = torch.arange(127, dtype=torch.int8).view(E4M3).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    check_quantize(torch.stack([x, -x]).to(device))


def test_the_op_gives_int8_unless_it_is_told(device):
    x = torch.randn(3, 8, device=device)
    assert all(map(torch.equal, torch.ops.nullskip.quantize(x), ns.quantize(x, INT8)))
    assert torch.ops.nullskip.quantize(x.to("meta"))[0].dtype == INT8


@pytest.mark.sanitize
def test_quantize_once_on_every_path(device):
    for (width, layout), dtype in zip(
        [(7, "contiguous"), (1280, "contiguous"), (5120, "contiguous"), (20_000, "contiguous"), (300, "transposed")],
        cycle(DTYPES),
    ):
        check_quantize(laid_out(tokens_of_many_sizes(9, width, dtype, "cpu").to(device), layout), "cpu")
