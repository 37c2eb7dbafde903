"""The messages that describe a cluster. They are public; the modules in this package are not."""

import os

# gRPC's core writes a line to stderr whenever a peer stops, which here is routine. It reads this when it starts.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

from farhand.protos.cluster_pb2 import (
    ClusterDef,
    ClusterDeviceFilters,
    JobDef,
    JobDeviceFilters,
    ServerDef,
    TaskDeviceFilters,
)

__all__ = ["ClusterDef", "ClusterDeviceFilters", "JobDef", "JobDeviceFilters", "ServerDef", "TaskDeviceFilters"]
