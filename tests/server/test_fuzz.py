"""No request, however odd, gets a 5xx or a broken stream, or harms the engine."""

from server.fuzzing import Fuzzer


def test_every_route_survives_requests_made_from_its_schema(guarded_server):
    fuzzer = Fuzzer(guarded_server, seed=0)
    assert list(fuzzer.faults(num_rounds=60)) == []
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        assert min(fuzzer.statuses[path][status] for status in (200, 400)) >= 10
    assert guarded_server.call("/v1/completions", {"prompt": "Hello"})[0] == 200
