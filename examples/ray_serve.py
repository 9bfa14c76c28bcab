"""Replicas of a model behind one address, under Ray Serve. In this folder, with a Ray cluster running:

    serve run ray_serve:replicas model=HuggingFaceTB/SmolLM2-135M-Instruct count=2 threads=4

Ray places the replicas, restarts them and routes between them. Each has its own batch and its own cache of prefixes.
With WOOTZ_API_KEY set they take that key, and without it only requests to the loopback address.
"""

import os

from ray import serve

import wootz as wz
from wootz.serve import create_app

QUEUE = 64  # Ray's default of five requests for a replica would keep its batch small


@serve.deployment(max_ongoing_requests=QUEUE, max_queued_requests=4 * QUEUE)
@serve.ingress()
class Replica:
    def __init__(self, source, threads, api_key):
        wz.set_num_threads(threads)
        name = os.path.basename(source)
        self.server = create_app(wz.llm.load(source), name, api_key=api_key, is_local=api_key is None)

    def __serve_build_asgi_app__(self):
        return self.server


def replicas(arguments):
    count, threads = int(arguments.get("count", 2)), int(arguments.get("threads", 1))
    deployment = Replica.options(num_replicas=count, ray_actor_options={"num_cpus": threads})
    return deployment.bind(arguments["model"], threads, os.environ.get("WOOTZ_API_KEY") or None)
