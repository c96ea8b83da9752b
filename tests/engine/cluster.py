"""A Ray cluster on this machine, for tests and benchmarks."""

import contextlib
import os
import tempfile
from unittest import mock

from tests import servers


@contextlib.contextmanager
def ray_cluster(home, *, nodes):
    """The address of nodes with one core each, which talk to nothing but loopback."""
    # Without this file Ray asks cloud metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with (
        tempfile.TemporaryDirectory(prefix="ray") as short,  # Its sockets' paths must be short.
        servers.http_server(home) as stub,
        mock.patch.dict(
            os.environ,
            HOME=str(home),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=stub.url,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_TMPDIR=short,
        ),
    ):
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            for _ in range(nodes - 1):
                cluster.add_node(**node)
            cluster.wait_for_nodes()
            yield cluster.address
        finally:
            cluster.shutdown()
