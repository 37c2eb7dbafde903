# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TaskStatus(_message.Message):
    __slots__ = ("protocol", "version", "task", "incarnation", "draining", "uptime_seconds", "memory_bytes", "live_tensors", "live_bytes", "ops_run", "contexts", "queued_batches", "metrics_address", "cpu_seconds", "memory_limit", "spilled_bytes", "second_copy_bytes", "pool_recoveries")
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
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECOND_COPY_BYTES_FIELD_NUMBER: _ClassVar[int]
    POOL_RECOVERIES_FIELD_NUMBER: _ClassVar[int]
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
    cpu_seconds: float
    memory_limit: int
    spilled_bytes: int
    second_copy_bytes: int
    pool_recoveries: int
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., task: _Optional[str] = ..., incarnation: _Optional[str] = ..., draining: bool = ..., uptime_seconds: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ..., ops_run: _Optional[int] = ..., contexts: _Optional[int] = ..., queued_batches: _Optional[int] = ..., metrics_address: _Optional[str] = ..., cpu_seconds: _Optional[float] = ..., memory_limit: _Optional[int] = ..., spilled_bytes: _Optional[int] = ..., second_copy_bytes: _Optional[int] = ..., pool_recoveries: _Optional[int] = ...) -> None: ...

class LayoutRequest(_message.Message):
    __slots__ = ("session", "handles")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, session: _Optional[bytes] = ..., handles: _Optional[_Iterable[int]] = ...) -> None: ...

class LayoutList(_message.Message):
    __slots__ = ("layouts",)
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    layouts: _containers.RepeatedCompositeFieldContainer[Layout]
    def __init__(self, layouts: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("handles", "shape", "dtype", "axis", "cuts")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    axis: int
    cuts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., axis: _Optional[int] = ..., cuts: _Optional[_Iterable[int]] = ...) -> None: ...
