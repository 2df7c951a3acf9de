"""Where spans go, and by which protocol."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from octavo.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_MODULES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
}
_HTTP_PATH = "/v1/traces"
_TIMEOUT_S = 2  # A collector that is down delays the server's exit by as much.


def check_exporter(endpoint: str) -> None:
    """Raises `StartupError`. It leaves the SDK unloaded, as the engine's start waits for this."""
    try:
        is_installed = find_spec(_MODULES[_protocol(endpoint)]) is not None
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise StartupError(
            "--otlp-traces-endpoint needs OpenTelemetry: "
            "pip install opentelemetry-sdk opentelemetry-exporter-otlp"
        )


def make_exporter(endpoint: str) -> "SpanExporter":
    if _protocol(endpoint) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        is_plain = not endpoint.startswith("https://")
        return grpc.OTLPSpanExporter(endpoint, insecure=is_plain, timeout=_TIMEOUT_S)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    if not urlsplit(endpoint).path.strip("/"):
        endpoint = endpoint.rstrip("/") + _HTTP_PATH
    return http.OTLPSpanExporter(endpoint, timeout=_TIMEOUT_S)


def _protocol(endpoint: str) -> str:
    """As in vLLM, the default is gRPC, though not for a URL that only HTTP has."""
    stated = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), None)
    protocol = stated or ("http/protobuf" if endpoint.endswith(_HTTP_PATH) else "grpc")
    if protocol not in _MODULES:
        raise StartupError(
            f"Traces cannot be sent by {protocol!r}: set {_PROTOCOL_VARIABLES[0]} to grpc or "
            "http/protobuf."
        )
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise StartupError("--otlp-traces-endpoint must begin with http:// or https://.")
    return protocol
