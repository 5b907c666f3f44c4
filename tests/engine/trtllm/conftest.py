import pytest

from engine.trtllm import stats
from tests.support.trtllm_standin.activate import PROFILES, standin
from tests.support.trtllm_standin.rig import Rig, load, write_model


@pytest.fixture(params=PROFILES)
def profile(request):
    """Each profile in turn, unless a test parametrizes this name itself."""
    return request.param


@pytest.fixture
def library(profile):
    with standin(profile, step_ms=0.1) as tensorrt_llm:
        yield tensorrt_llm


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
async def start(library, model, monkeypatch):
    """Starts engines over the stand-in, and closes them afterwards."""
    monkeypatch.setattr(stats, "INTERVAL", 0.005)
    rigs = []

    def start(folder=model, **options):
        engine = load(folder, **options)
        rigs.append(Rig(engine, library._standin.worker.RECENT[-1]))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.worker.unstuck.set()
        await rig.engine.close()
