from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListPipelinesRequest(_message.Message):
    __slots__ = ("omit_pipelines", "pipeline")
    OMIT_PIPELINES_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    omit_pipelines: bool
    pipeline: str
    def __init__(self, omit_pipelines: bool = ..., pipeline: _Optional[str] = ...) -> None: ...

class ListPipelinesResponse(_message.Message):
    __slots__ = ("pipelines", "threads", "processes", "process")
    PIPELINES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    pipelines: _containers.RepeatedCompositeFieldContainer[Pipeline]
    threads: int
    processes: int
    process: int
    def __init__(self, pipelines: _Optional[_Iterable[_Union[Pipeline, _Mapping]]] = ..., threads: _Optional[int] = ..., processes: _Optional[int] = ..., process: _Optional[int] = ...) -> None: ...

class Pipeline(_message.Message):
    __slots__ = ("name", "num_samples", "features", "labels", "classes", "deterministic", "shuffle", "max_bad_fraction", "order_fingerprint", "output_fingerprint", "on_request", "vocabularies", "statistics", "live", "warming", "early_order_fingerprint", "early_output_fingerprint", "kernel", "box_formats", "content_fingerprint", "batch_size", "drop_remainder", "batched", "unscheduled_output_fingerprint", "group_size", "always_grouped")
    class OrderFingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class VocabulariesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Vocabulary
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Vocabulary, _Mapping]] = ...) -> None: ...
    class StatisticsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Statistics
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Statistics, _Mapping]] = ...) -> None: ...
    class BoxFormatsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    MAX_BAD_FRACTION_FIELD_NUMBER: _ClassVar[int]
    ORDER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ON_REQUEST_FIELD_NUMBER: _ClassVar[int]
    VOCABULARIES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    WARMING_FIELD_NUMBER: _ClassVar[int]
    EARLY_ORDER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    EARLY_OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    BOX_FORMATS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    DROP_REMAINDER_FIELD_NUMBER: _ClassVar[int]
    BATCHED_FIELD_NUMBER: _ClassVar[int]
    UNSCHEDULED_OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_GROUPED_FIELD_NUMBER: _ClassVar[int]
    name: str
    num_samples: int
    features: Structure
    labels: Structure
    classes: _containers.RepeatedScalarFieldContainer[str]
    deterministic: bool
    shuffle: bool
    max_bad_fraction: float
    order_fingerprint: _containers.ScalarMap[str, str]
    output_fingerprint: str
    on_request: bool
    vocabularies: _containers.MessageMap[str, Vocabulary]
    statistics: _containers.MessageMap[str, Statistics]
    live: bool
    warming: Warming
    early_order_fingerprint: str
    early_output_fingerprint: str
    kernel: str
    box_formats: _containers.ScalarMap[str, str]
    content_fingerprint: str
    batch_size: int
    drop_remainder: bool
    batched: bool
    unscheduled_output_fingerprint: str
    group_size: int
    always_grouped: bool
    def __init__(self, name: _Optional[str] = ..., num_samples: _Optional[int] = ..., features: _Optional[_Union[Structure, _Mapping]] = ..., labels: _Optional[_Union[Structure, _Mapping]] = ..., classes: _Optional[_Iterable[str]] = ..., deterministic: bool = ..., shuffle: bool = ..., max_bad_fraction: _Optional[float] = ..., order_fingerprint: _Optional[_Mapping[str, str]] = ..., output_fingerprint: _Optional[str] = ..., on_request: bool = ..., vocabularies: _Optional[_Mapping[str, Vocabulary]] = ..., statistics: _Optional[_Mapping[str, Statistics]] = ..., live: bool = ..., warming: _Optional[_Union[Warming, _Mapping]] = ..., early_order_fingerprint: _Optional[str] = ..., early_output_fingerprint: _Optional[str] = ..., kernel: _Optional[str] = ..., box_formats: _Optional[_Mapping[str, str]] = ..., content_fingerprint: _Optional[str] = ..., batch_size: _Optional[int] = ..., drop_remainder: bool = ..., batched: bool = ..., unscheduled_output_fingerprint: _Optional[str] = ..., group_size: _Optional[int] = ..., always_grouped: bool = ...) -> None: ...

class Warming(_message.Message):
    __slots__ = ("what", "done", "total", "unit", "samples", "stored_bytes", "samples_per_second", "seconds_left", "projected_bytes", "work_done", "key", "readable", "error", "obstacle")
    WHAT_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    PROJECTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORK_DONE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    what: str
    done: int
    total: int
    unit: str
    samples: int
    stored_bytes: int
    samples_per_second: float
    seconds_left: float
    projected_bytes: int
    work_done: int
    key: str
    readable: int
    error: str
    obstacle: str
    def __init__(self, what: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., unit: _Optional[str] = ..., samples: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., seconds_left: _Optional[float] = ..., projected_bytes: _Optional[int] = ..., work_done: _Optional[int] = ..., key: _Optional[str] = ..., readable: _Optional[int] = ..., error: _Optional[str] = ..., obstacle: _Optional[str] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values: _Optional[_Iterable[str]] = ...) -> None: ...

class Statistics(_message.Message):
    __slots__ = ("mean", "std")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    mean: _containers.RepeatedScalarFieldContainer[float]
    std: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, mean: _Optional[_Iterable[float]] = ..., std: _Optional[_Iterable[float]] = ...) -> None: ...

class Structure(_message.Message):
    __slots__ = ("field", "dict", "tuple")
    class Entry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Structure
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Structure, _Mapping]] = ...) -> None: ...
    class Dict(_message.Message):
        __slots__ = ("entries",)
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[Structure.Entry]
        def __init__(self, entries: _Optional[_Iterable[_Union[Structure.Entry, _Mapping]]] = ...) -> None: ...
    class Tuple(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Structure]
        def __init__(self, items: _Optional[_Iterable[_Union[Structure, _Mapping]]] = ...) -> None: ...
    FIELD_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    field: Field
    dict: Structure.Dict
    tuple: Structure.Tuple
    def __init__(self, field: _Optional[_Union[Field, _Mapping]] = ..., dict: _Optional[_Union[Structure.Dict, _Mapping]] = ..., tuple: _Optional[_Union[Structure.Tuple, _Mapping]] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("name", "dtype", "shape", "fill")
    class Dimension(_message.Message):
        __slots__ = ("size",)
        SIZE_FIELD_NUMBER: _ClassVar[int]
        size: int
        def __init__(self, size: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedCompositeFieldContainer[Field.Dimension]
    fill: float
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[_Union[Field.Dimension, _Mapping]]] = ..., fill: _Optional[float] = ...) -> None: ...

class ReadBatchesRequest(_message.Message):
    __slots__ = ("pipeline", "output_fingerprint", "seed", "shuffle", "batch_size", "rank", "world_size", "remainder", "epoch", "position", "steps", "trainer", "group_size")
    class Remainder(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REMAINDER_KEEP: _ClassVar[ReadBatchesRequest.Remainder]
        REMAINDER_PAD: _ClassVar[ReadBatchesRequest.Remainder]
        REMAINDER_DROP: _ClassVar[ReadBatchesRequest.Remainder]
        REMAINDER_EXACT: _ClassVar[ReadBatchesRequest.Remainder]
    REMAINDER_KEEP: ReadBatchesRequest.Remainder
    REMAINDER_PAD: ReadBatchesRequest.Remainder
    REMAINDER_DROP: ReadBatchesRequest.Remainder
    REMAINDER_EXACT: ReadBatchesRequest.Remainder
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    output_fingerprint: str
    seed: int
    shuffle: bool
    batch_size: int
    rank: int
    world_size: int
    remainder: ReadBatchesRequest.Remainder
    epoch: int
    position: int
    steps: int
    trainer: Trainer
    group_size: int
    def __init__(self, pipeline: _Optional[str] = ..., output_fingerprint: _Optional[str] = ..., seed: _Optional[int] = ..., shuffle: bool = ..., batch_size: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., remainder: _Optional[_Union[ReadBatchesRequest.Remainder, str]] = ..., epoch: _Optional[int] = ..., position: _Optional[int] = ..., steps: _Optional[int] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., group_size: _Optional[int] = ...) -> None: ...

class ReadLiveRequest(_message.Message):
    __slots__ = ("pipeline", "batch_size", "rank", "world_size", "remainder", "trainer", "batches")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    batch_size: int
    rank: int
    world_size: int
    remainder: ReadBatchesRequest.Remainder
    trainer: Trainer
    batches: int
    def __init__(self, pipeline: _Optional[str] = ..., batch_size: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., remainder: _Optional[_Union[ReadBatchesRequest.Remainder, str]] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ..., batches: _Optional[int] = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("id", "tag", "waited_seconds", "pace")
    ID_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    id: str
    tag: str
    waited_seconds: float
    pace: Pace
    def __init__(self, id: _Optional[str] = ..., tag: _Optional[str] = ..., waited_seconds: _Optional[float] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("epoch", "position", "seconds", "batches", "samples", "bytes", "waited")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    position: int
    seconds: float
    batches: int
    samples: int
    bytes: int
    waited: Timing
    def __init__(self, epoch: _Optional[int] = ..., position: _Optional[int] = ..., seconds: _Optional[float] = ..., batches: _Optional[int] = ..., samples: _Optional[int] = ..., bytes: _Optional[int] = ..., waited: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("headers", "data", "progress")
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    headers: _containers.RepeatedCompositeFieldContainer[BatchHeader]
    data: bytes
    progress: Progress
    def __init__(self, headers: _Optional[_Iterable[_Union[BatchHeader, _Mapping]]] = ..., data: _Optional[bytes] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class BatchHeader(_message.Message):
    __slots__ = ("rows", "arrays", "lengths", "errors", "timing", "features", "labels", "rows_left_out")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    ROWS_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    rows: int
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    lengths: _containers.RepeatedCompositeFieldContainer[Array]
    errors: _containers.RepeatedCompositeFieldContainer[BadSample]
    timing: Timing
    features: Structure
    labels: Structure
    rows_left_out: int
    def __init__(self, rows: _Optional[int] = ..., arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., lengths: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., errors: _Optional[_Iterable[_Union[BadSample, _Mapping]]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., features: _Optional[_Union[Structure, _Mapping]] = ..., labels: _Optional[_Union[Structure, _Mapping]] = ..., rows_left_out: _Optional[int] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("name", "dtype", "shape", "byte_size", "loan")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BYTE_SIZE_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    byte_size: int
    loan: Loan
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., byte_size: _Optional[int] = ..., loan: _Optional[_Union[Loan, _Mapping]] = ...) -> None: ...

class Mailbox(_message.Message):
    __slots__ = ("secret", "boot_id", "cookie", "call", "least_bytes")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    COOKIE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    LEAST_BYTES_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    boot_id: bytes
    cookie: bytes
    call: int
    least_bytes: int
    def __init__(self, secret: _Optional[bytes] = ..., boot_id: _Optional[bytes] = ..., cookie: _Optional[bytes] = ..., call: _Optional[int] = ..., least_bytes: _Optional[int] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("id", "offset", "short_term")
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHORT_TERM_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    offset: int
    short_term: bool
    def __init__(self, id: _Optional[bytes] = ..., offset: _Optional[int] = ..., short_term: bool = ...) -> None: ...

class BadSample(_message.Message):
    __slots__ = ("row", "id", "key", "reason", "cause")
    ROW_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    row: int
    id: int
    key: str
    reason: str
    cause: str
    def __init__(self, row: _Optional[int] = ..., id: _Optional[int] = ..., key: _Optional[str] = ..., reason: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("storage_seconds", "decode_seconds", "network_seconds")
    STORAGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    storage_seconds: float
    decode_seconds: float
    network_seconds: float
    def __init__(self, storage_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ..., network_seconds: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("work_done", "stage", "key", "step")
    WORK_DONE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    work_done: int
    stage: str
    key: str
    step: str
    def __init__(self, work_done: _Optional[int] = ..., stage: _Optional[str] = ..., key: _Optional[str] = ..., step: _Optional[str] = ...) -> None: ...

class LoadBatchRequest(_message.Message):
    __slots__ = ("pipeline", "output_fingerprint", "seed", "position", "rows", "columns", "trainer")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    output_fingerprint: str
    seed: int
    position: int
    rows: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    trainer: Trainer
    def __init__(self, pipeline: _Optional[str] = ..., output_fingerprint: _Optional[str] = ..., seed: _Optional[int] = ..., position: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "values", "array", "numbers", "lengths")
    class Value(_message.Message):
        __slots__ = ("text", "data")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        text: str
        data: bytes
        def __init__(self, text: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedCompositeFieldContainer[Column.Value]
    array: Array
    numbers: bytes
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[_Union[Column.Value, _Mapping]]] = ..., array: _Optional[_Union[Array, _Mapping]] = ..., numbers: _Optional[bytes] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadLabelsRequest(_message.Message):
    __slots__ = ("pipeline", "output_fingerprint", "first_id")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    output_fingerprint: str
    first_id: int
    def __init__(self, pipeline: _Optional[str] = ..., output_fingerprint: _Optional[str] = ..., first_id: _Optional[int] = ...) -> None: ...

class GetKeysRequest(_message.Message):
    __slots__ = ("pipeline", "ids", "batch", "order_fingerprint")
    class OrderFingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    ORDER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    batch: ReadBatchesRequest
    order_fingerprint: _containers.ScalarMap[str, str]
    def __init__(self, pipeline: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., batch: _Optional[_Union[ReadBatchesRequest, _Mapping]] = ..., order_fingerprint: _Optional[_Mapping[str, str]] = ...) -> None: ...

class GetKeysResponse(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[str]] = ...) -> None: ...

class EndStreamRequest(_message.Message):
    __slots__ = ("pipeline", "trainer")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    trainer: Trainer
    def __init__(self, pipeline: _Optional[str] = ..., trainer: _Optional[_Union[Trainer, _Mapping]] = ...) -> None: ...

class EndStreamResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("pipeline",)
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    def __init__(self, pipeline: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("id", "uptime_seconds", "device", "processes", "processes_serving", "threads", "busy_threads", "pipelines")
    ID_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_SERVING_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    BUSY_THREADS_FIELD_NUMBER: _ClassVar[int]
    PIPELINES_FIELD_NUMBER: _ClassVar[int]
    id: str
    uptime_seconds: float
    device: str
    processes: int
    processes_serving: int
    threads: int
    busy_threads: float
    pipelines: _containers.RepeatedCompositeFieldContainer[PipelineStatus]
    def __init__(self, id: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., device: _Optional[str] = ..., processes: _Optional[int] = ..., processes_serving: _Optional[int] = ..., threads: _Optional[int] = ..., busy_threads: _Optional[float] = ..., pipelines: _Optional[_Iterable[_Union[PipelineStatus, _Mapping]]] = ...) -> None: ...

class PipelineStatus(_message.Message):
    __slots__ = ("name", "summary", "notes", "num_samples", "live", "warming", "outputs", "more_outputs", "samples_per_second", "bytes_per_second", "busy_threads", "tokens_per_second", "sources", "peak_busy_threads", "history", "trainers", "bad_samples_met", "bad_samples", "stall")
    class Output(_message.Message):
        __slots__ = ("is_label", "name", "type")
        IS_LABEL_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        is_label: bool
        name: str
        type: str
        def __init__(self, is_label: bool = ..., name: _Optional[str] = ..., type: _Optional[str] = ...) -> None: ...
    class Moment(_message.Message):
        __slots__ = ("samples_per_second", "bytes_per_second", "pending", "ready", "wait_fraction", "tokens_per_second")
        SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        PENDING_FIELD_NUMBER: _ClassVar[int]
        READY_FIELD_NUMBER: _ClassVar[int]
        WAIT_FRACTION_FIELD_NUMBER: _ClassVar[int]
        TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        samples_per_second: float
        bytes_per_second: float
        pending: int
        ready: int
        wait_fraction: float
        tokens_per_second: float
        def __init__(self, samples_per_second: _Optional[float] = ..., bytes_per_second: _Optional[float] = ..., pending: _Optional[int] = ..., ready: _Optional[int] = ..., wait_fraction: _Optional[float] = ..., tokens_per_second: _Optional[float] = ...) -> None: ...
    class Source(_message.Message):
        __slots__ = ("name", "samples_per_second", "tokens_per_second")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        name: str
        samples_per_second: float
        tokens_per_second: float
        def __init__(self, name: _Optional[str] = ..., samples_per_second: _Optional[float] = ..., tokens_per_second: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    WARMING_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MORE_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BUSY_THREADS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BUSY_THREADS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    BAD_SAMPLES_MET_FIELD_NUMBER: _ClassVar[int]
    BAD_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    STALL_FIELD_NUMBER: _ClassVar[int]
    name: str
    summary: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    num_samples: int
    live: bool
    warming: Warming
    outputs: _containers.RepeatedCompositeFieldContainer[PipelineStatus.Output]
    more_outputs: int
    samples_per_second: float
    bytes_per_second: float
    busy_threads: float
    tokens_per_second: float
    sources: _containers.RepeatedCompositeFieldContainer[PipelineStatus.Source]
    peak_busy_threads: float
    history: _containers.RepeatedCompositeFieldContainer[PipelineStatus.Moment]
    trainers: _containers.RepeatedCompositeFieldContainer[TrainerStatus]
    bad_samples_met: int
    bad_samples: _containers.RepeatedCompositeFieldContainer[BadSample]
    stall: Stall
    def __init__(self, name: _Optional[str] = ..., summary: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ..., num_samples: _Optional[int] = ..., live: bool = ..., warming: _Optional[_Union[Warming, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[PipelineStatus.Output, _Mapping]]] = ..., more_outputs: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., bytes_per_second: _Optional[float] = ..., busy_threads: _Optional[float] = ..., tokens_per_second: _Optional[float] = ..., sources: _Optional[_Iterable[_Union[PipelineStatus.Source, _Mapping]]] = ..., peak_busy_threads: _Optional[float] = ..., history: _Optional[_Iterable[_Union[PipelineStatus.Moment, _Mapping]]] = ..., trainers: _Optional[_Iterable[_Union[TrainerStatus, _Mapping]]] = ..., bad_samples_met: _Optional[int] = ..., bad_samples: _Optional[_Iterable[_Union[BadSample, _Mapping]]] = ..., stall: _Optional[_Union[Stall, _Mapping]] = ...) -> None: ...

class TrainerStatus(_message.Message):
    __slots__ = ("id", "tag", "rank", "world_size", "batch_size", "pace", "pace_age_seconds", "silent_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    PACE_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    tag: str
    rank: int
    world_size: int
    batch_size: int
    pace: Pace
    pace_age_seconds: float
    silent_seconds: float
    def __init__(self, id: _Optional[str] = ..., tag: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., batch_size: _Optional[int] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., pace_age_seconds: _Optional[float] = ..., silent_seconds: _Optional[float] = ...) -> None: ...

class Stall(_message.Message):
    __slots__ = ("seconds", "stage", "key")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    stage: str
    key: str
    def __init__(self, seconds: _Optional[float] = ..., stage: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...
