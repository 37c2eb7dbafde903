"""The messages that describe a cluster. They are public; the modules in this package are not."""

from farhand.protos.cluster_pb2 import (
    ClusterDef,
    ClusterDeviceFilters,
    JobDef,
    JobDeviceFilters,
    ServerDef,
    TaskDeviceFilters,
)

__all__ = ["ClusterDef", "ClusterDeviceFilters", "JobDef", "JobDeviceFilters", "ServerDef", "TaskDeviceFilters"]
