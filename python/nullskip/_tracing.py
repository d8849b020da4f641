"""Tells torch.export from torch.compile."""

import torch


def is_exporting() -> bool:
    # In a torch that has this flag, torch's own function is true under torch.compile too.
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
