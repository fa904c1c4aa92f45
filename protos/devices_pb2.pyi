from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResourceCompressionFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESOURCE_COMPRESSION_FORMAT_UNSPECIFIED: _ClassVar[ResourceCompressionFormat]
    RESOURCE_COMPRESSION_FORMAT_GZIP: _ClassVar[ResourceCompressionFormat]
RESOURCE_COMPRESSION_FORMAT_UNSPECIFIED: ResourceCompressionFormat
RESOURCE_COMPRESSION_FORMAT_GZIP: ResourceCompressionFormat

class Duration(_message.Message):
    __slots__ = ("seconds", "nanos")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    NANOS_FIELD_NUMBER: _ClassVar[int]
    seconds: int
    nanos: int
    def __init__(self, seconds: _Optional[int] = ..., nanos: _Optional[int] = ...) -> None: ...

class Any(_message.Message):
    __slots__ = ("type_url", "value")
    TYPE_URL_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    type_url: str
    value: bytes
    def __init__(self, type_url: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("name", "metadata", "done", "error", "response")
    NAME_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    name: str
    metadata: Any
    done: bool
    error: Status
    response: Any
    def __init__(self, name: _Optional[str] = ..., metadata: _Optional[_Union[Any, _Mapping]] = ..., done: bool = ..., error: _Optional[_Union[Status, _Mapping]] = ..., response: _Optional[_Union[Any, _Mapping]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ForwardingInfo(_message.Message):
    __slots__ = ("target_uri_prefix", "extra_request_headers")
    class ExtraRequestHeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TARGET_URI_PREFIX_FIELD_NUMBER: _ClassVar[int]
    EXTRA_REQUEST_HEADERS_FIELD_NUMBER: _ClassVar[int]
    target_uri_prefix: str
    extra_request_headers: _containers.ScalarMap[str, str]
    def __init__(self, target_uri_prefix: _Optional[str] = ..., extra_request_headers: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RetryWindow(_message.Message):
    __slots__ = ("delay_min", "delay_max")
    DELAY_MIN_FIELD_NUMBER: _ClassVar[int]
    DELAY_MAX_FIELD_NUMBER: _ClassVar[int]
    delay_min: Duration
    delay_max: Duration
    def __init__(self, delay_min: _Optional[_Union[Duration, _Mapping]] = ..., delay_max: _Optional[_Union[Duration, _Mapping]] = ...) -> None: ...

class ResourceCapabilities(_message.Message):
    __slots__ = ("supported_compression_formats",)
    SUPPORTED_COMPRESSION_FORMATS_FIELD_NUMBER: _ClassVar[int]
    supported_compression_formats: _containers.RepeatedScalarFieldContainer[ResourceCompressionFormat]
    def __init__(self, supported_compression_formats: _Optional[_Iterable[_Union[ResourceCompressionFormat, str]]] = ...) -> None: ...

class Resource(_message.Message):
    __slots__ = ("uri", "inline_resource")
    class InlineResource(_message.Message):
        __slots__ = ("data", "compression_format")
        DATA_FIELD_NUMBER: _ClassVar[int]
        COMPRESSION_FORMAT_FIELD_NUMBER: _ClassVar[int]
        data: bytes
        compression_format: ResourceCompressionFormat
        def __init__(self, data: _Optional[bytes] = ..., compression_format: _Optional[_Union[ResourceCompressionFormat, str]] = ...) -> None: ...
    URI_FIELD_NUMBER: _ClassVar[int]
    INLINE_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    uri: str
    inline_resource: Resource.InlineResource
    def __init__(self, uri: _Optional[str] = ..., inline_resource: _Optional[_Union[Resource.InlineResource, _Mapping]] = ...) -> None: ...

class EligibilityEvalTaskRequest(_message.Message):
    __slots__ = ("resource_capabilities",)
    RESOURCE_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    resource_capabilities: ResourceCapabilities
    def __init__(self, resource_capabilities: _Optional[_Union[ResourceCapabilities, _Mapping]] = ...) -> None: ...

class EligibilityEvalTaskResponse(_message.Message):
    __slots__ = ("task_assignment_forwarding_info", "session_id", "eligibility_eval_task", "no_eligibility_eval_configured", "rejection_info", "retry_window_if_accepted", "retry_window_if_rejected")
    TASK_ASSIGNMENT_FORWARDING_INFO_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    ELIGIBILITY_EVAL_TASK_FIELD_NUMBER: _ClassVar[int]
    NO_ELIGIBILITY_EVAL_CONFIGURED_FIELD_NUMBER: _ClassVar[int]
    REJECTION_INFO_FIELD_NUMBER: _ClassVar[int]
    RETRY_WINDOW_IF_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    RETRY_WINDOW_IF_REJECTED_FIELD_NUMBER: _ClassVar[int]
    task_assignment_forwarding_info: ForwardingInfo
    session_id: str
    eligibility_eval_task: Empty
    no_eligibility_eval_configured: Empty
    rejection_info: Empty
    retry_window_if_accepted: RetryWindow
    retry_window_if_rejected: RetryWindow
    def __init__(self, task_assignment_forwarding_info: _Optional[_Union[ForwardingInfo, _Mapping]] = ..., session_id: _Optional[str] = ..., eligibility_eval_task: _Optional[_Union[Empty, _Mapping]] = ..., no_eligibility_eval_configured: _Optional[_Union[Empty, _Mapping]] = ..., rejection_info: _Optional[_Union[Empty, _Mapping]] = ..., retry_window_if_accepted: _Optional[_Union[RetryWindow, _Mapping]] = ..., retry_window_if_rejected: _Optional[_Union[RetryWindow, _Mapping]] = ...) -> None: ...

class StartTaskAssignmentRequest(_message.Message):
    __slots__ = ("resource_capabilities",)
    RESOURCE_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    resource_capabilities: ResourceCapabilities
    def __init__(self, resource_capabilities: _Optional[_Union[ResourceCapabilities, _Mapping]] = ...) -> None: ...

class StartTaskAssignmentMetadata(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartTaskAssignmentResponse(_message.Message):
    __slots__ = ("task_assignment", "rejection_info")
    TASK_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    REJECTION_INFO_FIELD_NUMBER: _ClassVar[int]
    task_assignment: TaskAssignment
    rejection_info: Empty
    def __init__(self, task_assignment: _Optional[_Union[TaskAssignment, _Mapping]] = ..., rejection_info: _Optional[_Union[Empty, _Mapping]] = ...) -> None: ...

class PerformMultipleTaskAssignmentsRequest(_message.Message):
    __slots__ = ("resource_capabilities", "task_names")
    RESOURCE_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    TASK_NAMES_FIELD_NUMBER: _ClassVar[int]
    resource_capabilities: ResourceCapabilities
    task_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, resource_capabilities: _Optional[_Union[ResourceCapabilities, _Mapping]] = ..., task_names: _Optional[_Iterable[str]] = ...) -> None: ...

class PerformMultipleTaskAssignmentsResponse(_message.Message):
    __slots__ = ("task_assignments",)
    TASK_ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    task_assignments: _containers.RepeatedCompositeFieldContainer[TaskAssignment]
    def __init__(self, task_assignments: _Optional[_Iterable[_Union[TaskAssignment, _Mapping]]] = ...) -> None: ...

class TaskAssignment(_message.Message):
    __slots__ = ("aggregation_data_forwarding_info", "aggregation_id", "init_checkpoint", "plan", "session_id", "authorization_token", "task_name", "federated_select_uri_info", "aggregation_info", "secure_aggregation_info", "confidential_aggregation_info")
    AGGREGATION_DATA_FORWARDING_INFO_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_ID_FIELD_NUMBER: _ClassVar[int]
    INIT_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHORIZATION_TOKEN_FIELD_NUMBER: _ClassVar[int]
    TASK_NAME_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_SELECT_URI_INFO_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_INFO_FIELD_NUMBER: _ClassVar[int]
    SECURE_AGGREGATION_INFO_FIELD_NUMBER: _ClassVar[int]
    CONFIDENTIAL_AGGREGATION_INFO_FIELD_NUMBER: _ClassVar[int]
    aggregation_data_forwarding_info: ForwardingInfo
    aggregation_id: str
    init_checkpoint: Resource
    plan: Resource
    session_id: str
    authorization_token: str
    task_name: str
    federated_select_uri_info: FederatedSelectUriInfo
    aggregation_info: Empty
    secure_aggregation_info: SecureAggregationInfo
    confidential_aggregation_info: Empty
    def __init__(self, aggregation_data_forwarding_info: _Optional[_Union[ForwardingInfo, _Mapping]] = ..., aggregation_id: _Optional[str] = ..., init_checkpoint: _Optional[_Union[Resource, _Mapping]] = ..., plan: _Optional[_Union[Resource, _Mapping]] = ..., session_id: _Optional[str] = ..., authorization_token: _Optional[str] = ..., task_name: _Optional[str] = ..., federated_select_uri_info: _Optional[_Union[FederatedSelectUriInfo, _Mapping]] = ..., aggregation_info: _Optional[_Union[Empty, _Mapping]] = ..., secure_aggregation_info: _Optional[_Union[SecureAggregationInfo, _Mapping]] = ..., confidential_aggregation_info: _Optional[_Union[Empty, _Mapping]] = ...) -> None: ...

class FederatedSelectUriInfo(_message.Message):
    __slots__ = ("uri_template",)
    URI_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    uri_template: str
    def __init__(self, uri_template: _Optional[str] = ...) -> None: ...

class ReportTaskResultRequest(_message.Message):
    __slots__ = ("computation_status_code", "aggregation_id", "task_name")
    COMPUTATION_STATUS_CODE_FIELD_NUMBER: _ClassVar[int]
    AGGREGATION_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_NAME_FIELD_NUMBER: _ClassVar[int]
    computation_status_code: int
    aggregation_id: str
    task_name: str
    def __init__(self, computation_status_code: _Optional[int] = ..., aggregation_id: _Optional[str] = ..., task_name: _Optional[str] = ...) -> None: ...

class StartAggregationDataUploadMetadata(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StartAggregationDataUploadResponse(_message.Message):
    __slots__ = ("aggregation_protocol_forwarding_info", "resource", "client_token")
    AGGREGATION_PROTOCOL_FORWARDING_INFO_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    aggregation_protocol_forwarding_info: ForwardingInfo
    resource: ByteStreamResource
    client_token: str
    def __init__(self, aggregation_protocol_forwarding_info: _Optional[_Union[ForwardingInfo, _Mapping]] = ..., resource: _Optional[_Union[ByteStreamResource, _Mapping]] = ..., client_token: _Optional[str] = ...) -> None: ...

class ByteStreamResource(_message.Message):
    __slots__ = ("data_upload_forwarding_info", "resource_name")
    DATA_UPLOAD_FORWARDING_INFO_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    data_upload_forwarding_info: ForwardingInfo
    resource_name: str
    def __init__(self, data_upload_forwarding_info: _Optional[_Union[ForwardingInfo, _Mapping]] = ..., resource_name: _Optional[str] = ...) -> None: ...

class SubmitAggregationResultRequest(_message.Message):
    __slots__ = ("resource_name",)
    RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    resource_name: str
    def __init__(self, resource_name: _Optional[str] = ...) -> None: ...

class SecureAggregationInfo(_message.Message):
    __slots__ = ("minimum_clients_in_server_visible_aggregate",)
    MINIMUM_CLIENTS_IN_SERVER_VISIBLE_AGGREGATE_FIELD_NUMBER: _ClassVar[int]
    minimum_clients_in_server_visible_aggregate: int
    def __init__(self, minimum_clients_in_server_visible_aggregate: _Optional[int] = ...) -> None: ...

class StartSecureAggregationResponse(_message.Message):
    __slots__ = ("forwarding_info", "aggregands", "cohort", "masked_resource", "plain_resource", "client_token")
    class Aggregand(_message.Message):
        __slots__ = ("modulus",)
        MODULUS_FIELD_NUMBER: _ClassVar[int]
        modulus: int
        def __init__(self, modulus: _Optional[int] = ...) -> None: ...
    class CohortInfo(_message.Message):
        __slots__ = ("size", "threshold")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        THRESHOLD_FIELD_NUMBER: _ClassVar[int]
        size: int
        threshold: int
        def __init__(self, size: _Optional[int] = ..., threshold: _Optional[int] = ...) -> None: ...
    class AggregandsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StartSecureAggregationResponse.Aggregand
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StartSecureAggregationResponse.Aggregand, _Mapping]] = ...) -> None: ...
    FORWARDING_INFO_FIELD_NUMBER: _ClassVar[int]
    AGGREGANDS_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    MASKED_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    PLAIN_RESOURCE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    forwarding_info: ForwardingInfo
    aggregands: _containers.MessageMap[str, StartSecureAggregationResponse.Aggregand]
    cohort: StartSecureAggregationResponse.CohortInfo
    masked_resource: ByteStreamResource
    plain_resource: ByteStreamResource
    client_token: str
    def __init__(self, forwarding_info: _Optional[_Union[ForwardingInfo, _Mapping]] = ..., aggregands: _Optional[_Mapping[str, StartSecureAggregationResponse.Aggregand]] = ..., cohort: _Optional[_Union[StartSecureAggregationResponse.CohortInfo, _Mapping]] = ..., masked_resource: _Optional[_Union[ByteStreamResource, _Mapping]] = ..., plain_resource: _Optional[_Union[ByteStreamResource, _Mapping]] = ..., client_token: _Optional[str] = ...) -> None: ...

class PublicKeys(_message.Message):
    __slots__ = ("noise", "encryption")
    NOISE_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    noise: bytes
    encryption: bytes
    def __init__(self, noise: _Optional[bytes] = ..., encryption: _Optional[bytes] = ...) -> None: ...

class AdvertiseKeys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: PublicKeys
    def __init__(self, keys: _Optional[_Union[PublicKeys, _Mapping]] = ...) -> None: ...

class KeyList(_message.Message):
    __slots__ = ("keys", "session_id")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[PublicKeys]
    session_id: bytes
    def __init__(self, keys: _Optional[_Iterable[_Union[PublicKeys, _Mapping]]] = ..., session_id: _Optional[bytes] = ...) -> None: ...

class AdvertiseKeysRequest(_message.Message):
    __slots__ = ("advertised",)
    ADVERTISED_FIELD_NUMBER: _ClassVar[int]
    advertised: AdvertiseKeys
    def __init__(self, advertised: _Optional[_Union[AdvertiseKeys, _Mapping]] = ...) -> None: ...

class AdvertiseKeysMetadata(_message.Message):
    __slots__ = ("polling_interval",)
    POLLING_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    polling_interval: Duration
    def __init__(self, polling_interval: _Optional[_Union[Duration, _Mapping]] = ...) -> None: ...

class AdvertiseKeysResponse(_message.Message):
    __slots__ = ("key_list",)
    KEY_LIST_FIELD_NUMBER: _ClassVar[int]
    key_list: KeyList
    def __init__(self, key_list: _Optional[_Union[KeyList, _Mapping]] = ...) -> None: ...

class SharePair(_message.Message):
    __slots__ = ("noise_key_share", "self_key_share")
    NOISE_KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
    SELF_KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
    noise_key_share: bytes
    self_key_share: bytes
    def __init__(self, noise_key_share: _Optional[bytes] = ..., self_key_share: _Optional[bytes] = ...) -> None: ...

class EncryptedShares(_message.Message):
    __slots__ = ("pairs",)
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    pairs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, pairs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ShareKeysRequest(_message.Message):
    __slots__ = ("shares",)
    SHARES_FIELD_NUMBER: _ClassVar[int]
    shares: EncryptedShares
    def __init__(self, shares: _Optional[_Union[EncryptedShares, _Mapping]] = ...) -> None: ...

class ShareKeysMetadata(_message.Message):
    __slots__ = ("polling_interval",)
    POLLING_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    polling_interval: Duration
    def __init__(self, polling_interval: _Optional[_Union[Duration, _Mapping]] = ...) -> None: ...

class ShareKeysResponse(_message.Message):
    __slots__ = ("shares",)
    SHARES_FIELD_NUMBER: _ClassVar[int]
    shares: EncryptedShares
    def __init__(self, shares: _Optional[_Union[EncryptedShares, _Mapping]] = ...) -> None: ...

class MaskedVectors(_message.Message):
    __slots__ = ("vectors",)
    class Packed(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: bytes
        def __init__(self, values: _Optional[bytes] = ...) -> None: ...
    class VectorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: MaskedVectors.Packed
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[MaskedVectors.Packed, _Mapping]] = ...) -> None: ...
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    vectors: _containers.MessageMap[str, MaskedVectors.Packed]
    def __init__(self, vectors: _Optional[_Mapping[str, MaskedVectors.Packed]] = ...) -> None: ...

class SubmitSecureAggregationResultRequest(_message.Message):
    __slots__ = ("masked_resource_name", "plain_resource_name")
    MASKED_RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    PLAIN_RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    masked_resource_name: str
    plain_resource_name: str
    def __init__(self, masked_resource_name: _Optional[str] = ..., plain_resource_name: _Optional[str] = ...) -> None: ...

class SubmitSecureAggregationResultMetadata(_message.Message):
    __slots__ = ("polling_interval",)
    POLLING_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    polling_interval: Duration
    def __init__(self, polling_interval: _Optional[_Union[Duration, _Mapping]] = ...) -> None: ...

class UnmaskingRequest(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dropped: _Optional[_Iterable[int]] = ...) -> None: ...

class SubmitSecureAggregationResultResponse(_message.Message):
    __slots__ = ("request",)
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    request: UnmaskingRequest
    def __init__(self, request: _Optional[_Union[UnmaskingRequest, _Mapping]] = ...) -> None: ...

class UnmaskingResponse(_message.Message):
    __slots__ = ("shares",)
    class Share(_message.Message):
        __slots__ = ("noise_key_share", "self_key_share")
        NOISE_KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
        SELF_KEY_SHARE_FIELD_NUMBER: _ClassVar[int]
        noise_key_share: bytes
        self_key_share: bytes
        def __init__(self, noise_key_share: _Optional[bytes] = ..., self_key_share: _Optional[bytes] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.RepeatedCompositeFieldContainer[UnmaskingResponse.Share]
    def __init__(self, shares: _Optional[_Iterable[_Union[UnmaskingResponse.Share, _Mapping]]] = ...) -> None: ...

class UnmaskRequest(_message.Message):
    __slots__ = ("response",)
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response: UnmaskingResponse
    def __init__(self, response: _Optional[_Union[UnmaskingResponse, _Mapping]] = ...) -> None: ...

class AbortSecureAggregationRequest(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: Status
    def __init__(self, status: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...
