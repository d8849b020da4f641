"""`compress`: from a dense model to a packed one, a block at a time."""

from nullskip._compress.calibration import sample_tokens
from nullskip._compress.recipe import Recipe, Result
from nullskip._compress.run import compress, run
from nullskip._compress.tokens import USUAL_WINDOW, usual_window

__all__ = ["USUAL_WINDOW", "Recipe", "Result", "compress", "run", "sample_tokens", "usual_window"]
