import itertools
import os

import pytest
import torch

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    """The name of each device in turn. A build without CUDA kernels fails on a machine with a GPU; it does not skip."""
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NO_GPU)])
def cuda(request):
    return request.param


def pytest_configure():
    """Whatever runs outside a test finds no tuning table, and can save none."""
    os.environ["NULLSKIP_CACHE_DIR"] = os.devnull


@pytest.fixture(autouse=True, scope="session")
def nothing_compiled_earlier(tmp_path_factory):
    """Inductor's keys do not cover our handlers' code, so its cache would give graphs that older code has traced."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


_CACHE_NUMBERS = itertools.count()


@pytest.fixture
def cache(tmp_path_factory):
    """The folder of this test's own tuning table. It does not exist yet."""
    folder = tmp_path_factory.getbasetemp() / "caches" / str(next(_CACHE_NUMBERS))
    os.environ["NULLSKIP_CACHE_DIR"] = str(folder)
    yield folder
    os.environ["NULLSKIP_CACHE_DIR"] = os.devnull


@pytest.fixture(autouse=True)
def isolated(cache):
    """Each test starts from one seed and with no kernel forced, whatever the shell or an earlier test has set."""
    torch.manual_seed(0)
    os.environ.pop("NULLSKIP_KERNEL", None)
    yield
    os.environ.pop("NULLSKIP_KERNEL", None)
