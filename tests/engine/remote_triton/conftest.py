import pytest

from tests.engine.remote_triton import standins


@pytest.fixture
def start():
    """Starts stand-ins, and stops them afterwards."""
    started = []
    yield lambda *args, **options: started.append(standins.start(*args, **options)) or started[-1]
    for standin in started:
        standin.stop()


@pytest.fixture
async def connect(start):
    """Builds engines, and closes them before their stand-ins stop."""
    engines = []
    yield lambda *args, **options: engines.append(standins.connect(*args, **options)) or engines[-1]
    for engine in engines:
        await engine.close()


@pytest.fixture
def pair(start, connect):
    """A stand-in of some kind, and an engine for its model."""
    from tests.support.triton_standin import KINDS

    def make(kind, **options):
        standin = start(kind, **options)
        return standin, connect(standin.url, KINDS[kind])

    return make
