"""The lossy solvers. Each takes a finite float32 `[out, in]` weight, and runs on that weight's device."""

from collections.abc import Callable

from torch import Tensor

from nullskip._solvers.admm import admm
from nullskip._solvers.hessian import Hessian
from nullskip._solvers.masks import Target
from nullskip._solvers.sparsegpt import sparsegpt
from nullskip._solvers.wanda import wanda

# Magnitude needs no solver: it is `Target.project`.
SOLVERS: dict[str, Callable[[Tensor, Hessian, Target], Tensor]] = {"wanda": wanda, "sparsegpt": sparsegpt, "admm": admm}
METHODS = ("magnitude", *SOLVERS)
