import pytest

from server.serving import SMALL, Server
from tiny_chat import save_tiny_chat_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model_folder):
    limits = ["--max-num-seqs=16", "--max-num-batched-tokens=512"]
    with Server(
        model_folder, *SMALL, *limits, "--served_model_name", "tiny", 'alias "2"'
    ) as running:
        yield running.ready()
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def guarded_server(model_folder):
    """Needs a key, and has a short queue and a short context."""
    flags = ["--api-key=secret", "--max-num-queued-reqs=8", "--max-model-len=600"]
    with Server(model_folder, *SMALL, *flags, key="secret") as running:
        yield running.ready()
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def reference(model_folder):
    from tiny_chat import Reference

    return Reference(model_folder)
