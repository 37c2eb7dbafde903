# mypy: ignore-errors
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TaskStatus(_message.Message):
    __slots__ = ("protocol", "version", "task", "incarnation", "draining", "uptime_seconds", "memory_bytes", "live_tensors", "live_bytes", "ops_run", "contexts", "queued_batches", "metrics_address")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPS_RUN_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    task: str
    incarnation: str
    draining: bool
    uptime_seconds: float
    memory_bytes: int
    live_tensors: int
    live_bytes: int
    ops_run: int
    contexts: int
    queued_batches: int
    metrics_address: str
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., task: _Optional[str] = ..., incarnation: _Optional[str] = ..., draining: bool = ..., uptime_seconds: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ..., ops_run: _Optional[int] = ..., contexts: _Optional[int] = ..., queued_batches: _Optional[int] = ..., metrics_address: _Optional[str] = ...) -> None: ...
