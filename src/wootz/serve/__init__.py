"""OpenAI's HTTP API on a loaded model. It needs the extra `serve`."""

from wootz.serve.app import create_app

__all__ = ["create_app"]
