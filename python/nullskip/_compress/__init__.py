"""`compress`: from a dense model to a packed one, a block at a time."""

from nullskip._compress.calibration import sample_tokens
from nullskip._compress.recipe import Recipe, Result
from nullskip._compress.run import compress, run

__all__ = ["Recipe", "Result", "compress", "run", "sample_tokens"]
