# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HelloRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Identity(_message.Message):
    __slots__ = ("protocol", "version", "task", "incarnation", "devices", "device_filters", "local_socket", "port", "memory_limit", "arithmetic", "data_port", "data_key")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FILTERS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    DATA_KEY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    task: str
    incarnation: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    device_filters: _containers.RepeatedScalarFieldContainer[str]
    local_socket: str
    port: int
    memory_limit: int
    arithmetic: int
    data_port: int
    data_key: bytes
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., task: _Optional[str] = ..., incarnation: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., device_filters: _Optional[_Iterable[str]] = ..., local_socket: _Optional[str] = ..., port: _Optional[int] = ..., memory_limit: _Optional[int] = ..., arithmetic: _Optional[int] = ..., data_port: _Optional[int] = ..., data_key: _Optional[bytes] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("protocol", "task", "session", "resume", "attempt", "lease", "failure_timeout", "may_use_local_stream", "replaces")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    MAY_USE_LOCAL_STREAM_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    task: str
    session: bytes
    resume: bool
    attempt: int
    lease: float
    failure_timeout: float
    may_use_local_stream: bool
    replaces: bytes
    def __init__(self, protocol: _Optional[int] = ..., task: _Optional[str] = ..., session: _Optional[bytes] = ..., resume: bool = ..., attempt: _Optional[int] = ..., lease: _Optional[float] = ..., failure_timeout: _Optional[float] = ..., may_use_local_stream: bool = ..., replaces: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("identity", "accepted", "refusal")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    identity: Identity
    accepted: bool
    refusal: str
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., accepted: bool = ..., refusal: _Optional[str] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("serial", "task", "address", "session", "down", "gone", "local_socket", "broken", "data_address", "data_key")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    DATA_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DATA_KEY_FIELD_NUMBER: _ClassVar[int]
    serial: int
    task: str
    address: str
    session: bytes
    down: bool
    gone: str
    local_socket: str
    broken: bool
    data_address: str
    data_key: bytes
    def __init__(self, serial: _Optional[int] = ..., task: _Optional[str] = ..., address: _Optional[str] = ..., session: _Optional[bytes] = ..., down: bool = ..., gone: _Optional[str] = ..., local_socket: _Optional[str] = ..., broken: bool = ..., data_address: _Optional[str] = ..., data_key: _Optional[bytes] = ...) -> None: ...

class PeerList(_message.Message):
    __slots__ = ("peers", "ended_teams")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    ENDED_TEAMS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    ended_teams: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., ended_teams: _Optional[_Iterable[int]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("body", "number", "chunk", "transfer", "open", "peers", "cancels", "reports_seen", "close", "use_local_stream", "released", "stalled")
    BODY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_SEEN_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    USE_LOCAL_STREAM_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    number: int
    chunk: int
    transfer: bytes
    open: Open
    peers: PeerList
    cancels: int
    reports_seen: int
    close: bool
    use_local_stream: bool
    released: _containers.RepeatedScalarFieldContainer[int]
    stalled: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, body: _Optional[bytes] = ..., number: _Optional[int] = ..., chunk: _Optional[int] = ..., transfer: _Optional[bytes] = ..., open: _Optional[_Union[Open, _Mapping]] = ..., peers: _Optional[_Union[PeerList, _Mapping]] = ..., cancels: _Optional[int] = ..., reports_seen: _Optional[int] = ..., close: bool = ..., use_local_stream: bool = ..., released: _Optional[_Iterable[int]] = ..., stalled: _Optional[_Iterable[int]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("body", "number", "welcome", "done", "failed_copies", "failed_updates", "moving", "chunks_taken", "received", "late", "pins", "held_up_by", "used", "sheddings", "dropped_uplink", "has_backlog", "activity", "draining", "violation")
    BODY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILED_COPIES_FIELD_NUMBER: _ClassVar[int]
    FAILED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_TAKEN_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    HELD_UP_BY_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    SHEDDINGS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_UPLINK_FIELD_NUMBER: _ClassVar[int]
    HAS_BACKLOG_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    VIOLATION_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    number: int
    welcome: Welcome
    done: int
    failed_copies: int
    failed_updates: bool
    moving: _containers.RepeatedScalarFieldContainer[int]
    chunks_taken: int
    received: int
    late: _containers.RepeatedScalarFieldContainer[int]
    pins: _containers.RepeatedScalarFieldContainer[int]
    held_up_by: int
    used: int
    sheddings: int
    dropped_uplink: int
    has_backlog: bool
    activity: Activity
    draining: bool
    violation: str
    def __init__(self, body: _Optional[bytes] = ..., number: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., done: _Optional[int] = ..., failed_copies: _Optional[int] = ..., failed_updates: bool = ..., moving: _Optional[_Iterable[int]] = ..., chunks_taken: _Optional[int] = ..., received: _Optional[int] = ..., late: _Optional[_Iterable[int]] = ..., pins: _Optional[_Iterable[int]] = ..., held_up_by: _Optional[int] = ..., used: _Optional[int] = ..., sheddings: _Optional[int] = ..., dropped_uplink: _Optional[int] = ..., has_backlog: bool = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., draining: bool = ..., violation: _Optional[str] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("batch", "left", "site")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    batch: int
    left: float
    site: int
    def __init__(self, batch: _Optional[int] = ..., left: _Optional[float] = ..., site: _Optional[int] = ...) -> None: ...

class Bundle(_message.Message):
    __slots__ = ("body", "session", "pin", "source")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    session: bytes
    pin: int
    source: int
    def __init__(self, body: _Optional[bytes] = ..., session: _Optional[bytes] = ..., pin: _Optional[int] = ..., source: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("session", "pin", "skip", "shared", "wait_only")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    WAIT_ONLY_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    pin: int
    skip: int
    shared: bool
    wait_only: bool
    def __init__(self, session: _Optional[bytes] = ..., pin: _Optional[int] = ..., skip: _Optional[int] = ..., shared: bool = ..., wait_only: bool = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("body",)
    BODY_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    def __init__(self, body: _Optional[bytes] = ...) -> None: ...
