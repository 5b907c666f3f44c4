"""Fixtures for the embedded engine's tests."""

import gc

import pytest

from tests.engine.local.tiny import save_chat_model, save_model


@pytest.fixture(autouse=True)
def quick_collections():
    """Closing an engine collects garbage, which is slow if it must walk all of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a tiny model, waking a second thread takes longer than the work that it would share."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat_model"))
