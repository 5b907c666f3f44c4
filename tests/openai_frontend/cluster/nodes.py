"""Two Ray nodes on loopback, with Serve running, for as long as this program's input is open."""

import json
import sys
from pathlib import Path

import ray
from ray import serve
from ray.cluster_utils import Cluster

from openai_frontend.cluster.runtime import without_api_server
from tests.support.redis_server import free_port

if __name__ == "__main__":
    cluster = Cluster()
    try:
        with without_api_server():
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, dashboard_agent_listen_port=0)
        ray.init(cluster.address, log_to_driver=False)
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        Path(sys.argv[1]).write_text(json.dumps([cluster.address, f"http://127.0.0.1:{port}"]) + "\n")
        sys.stdin.read()
    finally:
        ray.shutdown()
        cluster.shutdown()
