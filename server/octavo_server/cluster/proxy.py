"""Runs in Ray's HTTP proxy, if RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names the function."""

import uvicorn.config


def use_octavo_connections() -> None:
    """uvicorn's own drop the body of a request with `Upgrade`, and Ray has no setting for them."""
    uvicorn.config.HTTP_PROTOCOLS["auto"] = "octavo_server.connection:Connection"
