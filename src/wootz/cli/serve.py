"""`wootz serve`: OpenAI's API over HTTP."""

import os
from typing import Annotated, Literal

from typer import BadParameter, Option

import wootz as wz
from wootz.cli import options
from wootz.cli.terminal import compile_progress, notice


def serve(
    model: options.ModelName = options.DEFAULT_MODEL,
    draft: options.Draft = None,
    host: Annotated[str, Option(help="The address to listen on. Any but the loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="WOOTZ_API_KEY", help="The key that clients have to send.")] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Let anyone who reaches --host use the model.")] = False,
    name: Annotated[str | None, Option(help="What answers call the model. Default: its hub or file name.")] = None,
    max_queue: Annotated[int, Option(min=1, help="How many choices may run or wait before a 429.")] = 256,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    dtype: Annotated[Literal["float32", "float16", "bfloat16"] | None, Option(help="The activations' type.")] = None,
    kv_dtype: Annotated[
        Literal["float32", "float16", "bfloat16", "int8"] | None, Option(help="The KV cache's type.")
    ] = None,
    activations: Annotated[
        Literal["int8", "exact"], Option(help="Whether quantized products round their input to 8 bits.")
    ] = "int8",
    max_context: options.MaxContext = None,
    cache_tokens: Annotated[int | None, Option(min=1, help="The size of the KV pool that requests share.")] = None,
    threads: options.Threads = None,
) -> None:
    """Serve a model through OpenAI's API. SIGTERM or Ctrl-C ends it once the running requests have ended."""
    try:
        from wootz.serve import create_app, listen
    except ModuleNotFoundError as error:
        raise wz.UnsupportedError(f"serve needs {error.name}: pip install 'wootz[serve]'") from None

    if api_key is not None and (no_api_key or not api_key.strip()):
        raise BadParameter("needs at least one character, and takes no --no-api-key", param_hint="'--api-key'")
    try:
        address = listen.Address.of(host, port)
    except (OSError, UnicodeError) as error:
        raise BadParameter(f"needs an address, got {host!r}: {error}", param_hint="'--host'") from None
    if not (address.is_local or api_key or no_api_key):
        message = f"other machines can reach {host}, so it needs --api-key or WOOTZ_API_KEY, or else --no-api-key"
        raise BadParameter(message, param_hint="'--host'")
    # A path would tell clients about this machine.
    name = name or (os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model)
    with address.listen() as listener:
        with compile_progress():
            loaded = wz.llm.load(
                model,
                draft=draft,
                device=device,
                quantize=quantize,
                dtype=dtype,
                kv_dtype=kv_dtype,
                activations=activations,
                max_context=max_context,
                cache_tokens=cache_tokens,
            )
            app = create_app(loaded, name, api_key=api_key, is_local=address.is_local, max_queue=max_queue)
        notice(f"serving {name} at {listen.url(listener)}")
        listen.run(app, listener)
