from fedbeam.protos import tensors_pb2 as _tensors_pb2
from google.protobuf import any_pb2 as _any_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Plan(_message.Message):
    __slots__ = ("server_savepoint", "phase", "version", "server_graph_bytes", "client_graph_bytes", "server_graph_prepare_bytes", "server_graph_result_bytes", "tensorflow_config_proto", "client_tflite_graph_bytes")
    class Phase(_message.Message):
        __slots__ = ("client_phase", "server_phase", "server_phase_v2")
        CLIENT_PHASE_FIELD_NUMBER: _ClassVar[int]
        SERVER_PHASE_FIELD_NUMBER: _ClassVar[int]
        SERVER_PHASE_V2_FIELD_NUMBER: _ClassVar[int]
        client_phase: ClientPhase
        server_phase: ServerPhase
        server_phase_v2: ServerPhaseV2
        def __init__(self, client_phase: _Optional[_Union[ClientPhase, _Mapping]] = ..., server_phase: _Optional[_Union[ServerPhase, _Mapping]] = ..., server_phase_v2: _Optional[_Union[ServerPhaseV2, _Mapping]] = ...) -> None: ...
    SERVER_SAVEPOINT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CLIENT_GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_PREPARE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_GRAPH_RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_CONFIG_PROTO_FIELD_NUMBER: _ClassVar[int]
    CLIENT_TFLITE_GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    server_savepoint: CheckpointOp
    phase: _containers.RepeatedCompositeFieldContainer[Plan.Phase]
    version: int
    server_graph_bytes: _any_pb2.Any
    client_graph_bytes: _any_pb2.Any
    server_graph_prepare_bytes: _any_pb2.Any
    server_graph_result_bytes: _any_pb2.Any
    tensorflow_config_proto: _any_pb2.Any
    client_tflite_graph_bytes: bytes
    def __init__(self, server_savepoint: _Optional[_Union[CheckpointOp, _Mapping]] = ..., phase: _Optional[_Iterable[_Union[Plan.Phase, _Mapping]]] = ..., version: _Optional[int] = ..., server_graph_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., client_graph_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., server_graph_prepare_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., server_graph_result_bytes: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., tensorflow_config_proto: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., client_tflite_graph_bytes: _Optional[bytes] = ...) -> None: ...

class ClientOnlyPlan(_message.Message):
    __slots__ = ("graph", "phase", "tensorflow_config_proto", "tflite_graph")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_CONFIG_PROTO_FIELD_NUMBER: _ClassVar[int]
    TFLITE_GRAPH_FIELD_NUMBER: _ClassVar[int]
    graph: bytes
    phase: ClientPhase
    tensorflow_config_proto: _any_pb2.Any
    tflite_graph: bytes
    def __init__(self, graph: _Optional[bytes] = ..., phase: _Optional[_Union[ClientPhase, _Mapping]] = ..., tensorflow_config_proto: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., tflite_graph: _Optional[bytes] = ...) -> None: ...

class ClientPhase(_message.Message):
    __slots__ = ("name", "tensorflow_spec", "federated_compute", "federated_example_query", "example_query_spec")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_SPEC_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_COMPUTE_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_EXAMPLE_QUERY_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_QUERY_SPEC_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensorflow_spec: TensorflowSpec
    federated_compute: FederatedComputeIORouter
    federated_example_query: FederatedExampleQueryIORouter
    example_query_spec: ExampleQuerySpec
    def __init__(self, name: _Optional[str] = ..., tensorflow_spec: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., federated_compute: _Optional[_Union[FederatedComputeIORouter, _Mapping]] = ..., federated_example_query: _Optional[_Union[FederatedExampleQueryIORouter, _Mapping]] = ..., example_query_spec: _Optional[_Union[ExampleQuerySpec, _Mapping]] = ...) -> None: ...

class ExampleQuerySpec(_message.Message):
    __slots__ = ("example_queries",)
    class OutputVectorSpec(_message.Message):
        __slots__ = ("vector_name", "data_type")
        class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            UNSPECIFIED: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            INT32: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            INT64: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            BOOL: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            FLOAT: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            DOUBLE: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            BYTES: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
            STRING: _ClassVar[ExampleQuerySpec.OutputVectorSpec.DataType]
        UNSPECIFIED: ExampleQuerySpec.OutputVectorSpec.DataType
        INT32: ExampleQuerySpec.OutputVectorSpec.DataType
        INT64: ExampleQuerySpec.OutputVectorSpec.DataType
        BOOL: ExampleQuerySpec.OutputVectorSpec.DataType
        FLOAT: ExampleQuerySpec.OutputVectorSpec.DataType
        DOUBLE: ExampleQuerySpec.OutputVectorSpec.DataType
        BYTES: ExampleQuerySpec.OutputVectorSpec.DataType
        STRING: ExampleQuerySpec.OutputVectorSpec.DataType
        VECTOR_NAME_FIELD_NUMBER: _ClassVar[int]
        DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
        vector_name: str
        data_type: ExampleQuerySpec.OutputVectorSpec.DataType
        def __init__(self, vector_name: _Optional[str] = ..., data_type: _Optional[_Union[ExampleQuerySpec.OutputVectorSpec.DataType, str]] = ...) -> None: ...
    class ExampleQuery(_message.Message):
        __slots__ = ("example_selector", "output_vector_specs")
        class OutputVectorSpecsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: ExampleQuerySpec.OutputVectorSpec
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ExampleQuerySpec.OutputVectorSpec, _Mapping]] = ...) -> None: ...
        EXAMPLE_SELECTOR_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_VECTOR_SPECS_FIELD_NUMBER: _ClassVar[int]
        example_selector: ExampleSelector
        output_vector_specs: _containers.MessageMap[str, ExampleQuerySpec.OutputVectorSpec]
        def __init__(self, example_selector: _Optional[_Union[ExampleSelector, _Mapping]] = ..., output_vector_specs: _Optional[_Mapping[str, ExampleQuerySpec.OutputVectorSpec]] = ...) -> None: ...
    EXAMPLE_QUERIES_FIELD_NUMBER: _ClassVar[int]
    example_queries: _containers.RepeatedCompositeFieldContainer[ExampleQuerySpec.ExampleQuery]
    def __init__(self, example_queries: _Optional[_Iterable[_Union[ExampleQuerySpec.ExampleQuery, _Mapping]]] = ...) -> None: ...

class FederatedExampleQueryIORouter(_message.Message):
    __slots__ = ("aggregations",)
    class AggregationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AggregationConfig
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AggregationConfig, _Mapping]] = ...) -> None: ...
    AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
    aggregations: _containers.MessageMap[str, AggregationConfig]
    def __init__(self, aggregations: _Optional[_Mapping[str, AggregationConfig]] = ...) -> None: ...

class TensorflowSpec(_message.Message):
    __slots__ = ("dataset_token_tensor_name", "input_tensor_specs", "output_tensor_specs", "target_node_names", "constant_inputs")
    class ConstantInputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensors_pb2.TensorProto
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensors_pb2.TensorProto, _Mapping]] = ...) -> None: ...
    DATASET_TOKEN_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    INPUT_TENSOR_SPECS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TENSOR_SPECS_FIELD_NUMBER: _ClassVar[int]
    TARGET_NODE_NAMES_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_INPUTS_FIELD_NUMBER: _ClassVar[int]
    dataset_token_tensor_name: str
    input_tensor_specs: _containers.RepeatedCompositeFieldContainer[_tensors_pb2.TensorSpecProto]
    output_tensor_specs: _containers.RepeatedCompositeFieldContainer[_tensors_pb2.TensorSpecProto]
    target_node_names: _containers.RepeatedScalarFieldContainer[str]
    constant_inputs: _containers.MessageMap[str, _tensors_pb2.TensorProto]
    def __init__(self, dataset_token_tensor_name: _Optional[str] = ..., input_tensor_specs: _Optional[_Iterable[_Union[_tensors_pb2.TensorSpecProto, _Mapping]]] = ..., output_tensor_specs: _Optional[_Iterable[_Union[_tensors_pb2.TensorSpecProto, _Mapping]]] = ..., target_node_names: _Optional[_Iterable[str]] = ..., constant_inputs: _Optional[_Mapping[str, _tensors_pb2.TensorProto]] = ...) -> None: ...

class FederatedComputeIORouter(_message.Message):
    __slots__ = ("input_filepath_tensor_name", "output_filepath_tensor_name", "aggregations")
    class AggregationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AggregationConfig
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AggregationConfig, _Mapping]] = ...) -> None: ...
    INPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
    input_filepath_tensor_name: str
    output_filepath_tensor_name: str
    aggregations: _containers.MessageMap[str, AggregationConfig]
    def __init__(self, input_filepath_tensor_name: _Optional[str] = ..., output_filepath_tensor_name: _Optional[str] = ..., aggregations: _Optional[_Mapping[str, AggregationConfig]] = ...) -> None: ...

class AggregationConfig(_message.Message):
    __slots__ = ("secure_aggregation", "federated_compute_checkpoint_aggregation")
    SECURE_AGGREGATION_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_COMPUTE_CHECKPOINT_AGGREGATION_FIELD_NUMBER: _ClassVar[int]
    secure_aggregation: SecureAggregationConfig
    federated_compute_checkpoint_aggregation: FederatedComputeCheckpointAggregation
    def __init__(self, secure_aggregation: _Optional[_Union[SecureAggregationConfig, _Mapping]] = ..., federated_compute_checkpoint_aggregation: _Optional[_Union[FederatedComputeCheckpointAggregation, _Mapping]] = ...) -> None: ...

class FederatedComputeCheckpointAggregation(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SecureAggregationConfig(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExampleSelector(_message.Message):
    __slots__ = ("criteria", "collection_uri", "resumption_token")
    CRITERIA_FIELD_NUMBER: _ClassVar[int]
    COLLECTION_URI_FIELD_NUMBER: _ClassVar[int]
    RESUMPTION_TOKEN_FIELD_NUMBER: _ClassVar[int]
    criteria: _any_pb2.Any
    collection_uri: str
    resumption_token: _any_pb2.Any
    def __init__(self, criteria: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., collection_uri: _Optional[str] = ..., resumption_token: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...

class SlicesSelector(_message.Message):
    __slots__ = ("served_at_id", "keys")
    SERVED_AT_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    served_at_id: str
    keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, served_at_id: _Optional[str] = ..., keys: _Optional[_Iterable[int]] = ...) -> None: ...

class ServerPhase(_message.Message):
    __slots__ = ("name", "phase_init_op", "write_client_init", "read_update", "aggregate_into_accumulators_op", "read_aggregated_update", "write_intermediate_update", "read_intermediate_update", "intermediate_aggregate_into_accumulators_op", "write_accumulators", "apply_aggregrated_updates_op", "metrics")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PHASE_INIT_OP_FIELD_NUMBER: _ClassVar[int]
    WRITE_CLIENT_INIT_FIELD_NUMBER: _ClassVar[int]
    READ_UPDATE_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_INTO_ACCUMULATORS_OP_FIELD_NUMBER: _ClassVar[int]
    READ_AGGREGATED_UPDATE_FIELD_NUMBER: _ClassVar[int]
    WRITE_INTERMEDIATE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    READ_INTERMEDIATE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    INTERMEDIATE_AGGREGATE_INTO_ACCUMULATORS_OP_FIELD_NUMBER: _ClassVar[int]
    WRITE_ACCUMULATORS_FIELD_NUMBER: _ClassVar[int]
    APPLY_AGGREGRATED_UPDATES_OP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    name: str
    phase_init_op: str
    write_client_init: CheckpointOp
    read_update: CheckpointOp
    aggregate_into_accumulators_op: str
    read_aggregated_update: CheckpointOp
    write_intermediate_update: CheckpointOp
    read_intermediate_update: CheckpointOp
    intermediate_aggregate_into_accumulators_op: str
    write_accumulators: CheckpointOp
    apply_aggregrated_updates_op: str
    metrics: _containers.RepeatedCompositeFieldContainer[Metric]
    def __init__(self, name: _Optional[str] = ..., phase_init_op: _Optional[str] = ..., write_client_init: _Optional[_Union[CheckpointOp, _Mapping]] = ..., read_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., aggregate_into_accumulators_op: _Optional[str] = ..., read_aggregated_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., write_intermediate_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., read_intermediate_update: _Optional[_Union[CheckpointOp, _Mapping]] = ..., intermediate_aggregate_into_accumulators_op: _Optional[str] = ..., write_accumulators: _Optional[_Union[CheckpointOp, _Mapping]] = ..., apply_aggregrated_updates_op: _Optional[str] = ..., metrics: _Optional[_Iterable[_Union[Metric, _Mapping]]] = ...) -> None: ...

class CheckpointOp(_message.Message):
    __slots__ = ("saver_def", "before_restore_op", "after_restore_op", "before_save_op", "after_save_op", "side_channel_tensors", "session_token_tensor_name")
    class SideChannelTensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SideChannel
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SideChannel, _Mapping]] = ...) -> None: ...
    SAVER_DEF_FIELD_NUMBER: _ClassVar[int]
    BEFORE_RESTORE_OP_FIELD_NUMBER: _ClassVar[int]
    AFTER_RESTORE_OP_FIELD_NUMBER: _ClassVar[int]
    BEFORE_SAVE_OP_FIELD_NUMBER: _ClassVar[int]
    AFTER_SAVE_OP_FIELD_NUMBER: _ClassVar[int]
    SIDE_CHANNEL_TENSORS_FIELD_NUMBER: _ClassVar[int]
    SESSION_TOKEN_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    saver_def: SaverDef
    before_restore_op: str
    after_restore_op: str
    before_save_op: str
    after_save_op: str
    side_channel_tensors: _containers.MessageMap[str, SideChannel]
    session_token_tensor_name: str
    def __init__(self, saver_def: _Optional[_Union[SaverDef, _Mapping]] = ..., before_restore_op: _Optional[str] = ..., after_restore_op: _Optional[str] = ..., before_save_op: _Optional[str] = ..., after_save_op: _Optional[str] = ..., side_channel_tensors: _Optional[_Mapping[str, SideChannel]] = ..., session_token_tensor_name: _Optional[str] = ...) -> None: ...

class SaverDef(_message.Message):
    __slots__ = ("filename_tensor_name", "save_tensor_name", "restore_op_name")
    FILENAME_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    SAVE_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    RESTORE_OP_NAME_FIELD_NUMBER: _ClassVar[int]
    filename_tensor_name: str
    save_tensor_name: str
    restore_op_name: str
    def __init__(self, filename_tensor_name: _Optional[str] = ..., save_tensor_name: _Optional[str] = ..., restore_op_name: _Optional[str] = ...) -> None: ...

class SideChannel(_message.Message):
    __slots__ = ("secure_aggregand", "restore_name")
    class SecureAggregand(_message.Message):
        __slots__ = ("dimension", "dtype", "quantized_input_bitwidth", "fixed_modulus", "modulus_times_shard_size")
        class Dimension(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        class FixedModulus(_message.Message):
            __slots__ = ("modulus",)
            MODULUS_FIELD_NUMBER: _ClassVar[int]
            modulus: int
            def __init__(self, modulus: _Optional[int] = ...) -> None: ...
        class ModulusTimesShardSize(_message.Message):
            __slots__ = ("base_modulus",)
            BASE_MODULUS_FIELD_NUMBER: _ClassVar[int]
            base_modulus: int
            def __init__(self, base_modulus: _Optional[int] = ...) -> None: ...
        DIMENSION_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        QUANTIZED_INPUT_BITWIDTH_FIELD_NUMBER: _ClassVar[int]
        FIXED_MODULUS_FIELD_NUMBER: _ClassVar[int]
        MODULUS_TIMES_SHARD_SIZE_FIELD_NUMBER: _ClassVar[int]
        dimension: _containers.RepeatedCompositeFieldContainer[SideChannel.SecureAggregand.Dimension]
        dtype: _tensors_pb2.DataType
        quantized_input_bitwidth: int
        fixed_modulus: SideChannel.SecureAggregand.FixedModulus
        modulus_times_shard_size: SideChannel.SecureAggregand.ModulusTimesShardSize
        def __init__(self, dimension: _Optional[_Iterable[_Union[SideChannel.SecureAggregand.Dimension, _Mapping]]] = ..., dtype: _Optional[_Union[_tensors_pb2.DataType, str]] = ..., quantized_input_bitwidth: _Optional[int] = ..., fixed_modulus: _Optional[_Union[SideChannel.SecureAggregand.FixedModulus, _Mapping]] = ..., modulus_times_shard_size: _Optional[_Union[SideChannel.SecureAggregand.ModulusTimesShardSize, _Mapping]] = ...) -> None: ...
    SECURE_AGGREGAND_FIELD_NUMBER: _ClassVar[int]
    RESTORE_NAME_FIELD_NUMBER: _ClassVar[int]
    secure_aggregand: SideChannel.SecureAggregand
    restore_name: str
    def __init__(self, secure_aggregand: _Optional[_Union[SideChannel.SecureAggregand, _Mapping]] = ..., restore_name: _Optional[str] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("variable_name", "stat_name", "weight_name")
    VARIABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    STAT_NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NAME_FIELD_NUMBER: _ClassVar[int]
    variable_name: str
    stat_name: str
    weight_name: str
    def __init__(self, variable_name: _Optional[str] = ..., stat_name: _Optional[str] = ..., weight_name: _Optional[str] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("read_op_name", "name", "tff_type")
    READ_OP_NAME_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TFF_TYPE_FIELD_NUMBER: _ClassVar[int]
    read_op_name: str
    name: str
    tff_type: bytes
    def __init__(self, read_op_name: _Optional[str] = ..., name: _Optional[str] = ..., tff_type: _Optional[bytes] = ...) -> None: ...

class ServerPhaseV2(_message.Message):
    __slots__ = ("name", "aggregations", "tensorflow_spec_prepare", "prepare_router", "tensorflow_spec_result", "result_router")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_SPEC_PREPARE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_ROUTER_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_SPEC_RESULT_FIELD_NUMBER: _ClassVar[int]
    RESULT_ROUTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    aggregations: _containers.RepeatedCompositeFieldContainer[ServerAggregationConfig]
    tensorflow_spec_prepare: TensorflowSpec
    prepare_router: ServerPrepareIORouter
    tensorflow_spec_result: TensorflowSpec
    result_router: ServerResultIORouter
    def __init__(self, name: _Optional[str] = ..., aggregations: _Optional[_Iterable[_Union[ServerAggregationConfig, _Mapping]]] = ..., tensorflow_spec_prepare: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., prepare_router: _Optional[_Union[ServerPrepareIORouter, _Mapping]] = ..., tensorflow_spec_result: _Optional[_Union[TensorflowSpec, _Mapping]] = ..., result_router: _Optional[_Union[ServerResultIORouter, _Mapping]] = ...) -> None: ...

class ServerPrepareIORouter(_message.Message):
    __slots__ = ("prepare_server_state_input_filepath_tensor_name", "prepare_output_filepath_tensor_name", "prepare_intermediate_state_output_filepath_tensor_name")
    PREPARE_SERVER_STATE_INPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    PREPARE_OUTPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    PREPARE_INTERMEDIATE_STATE_OUTPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    prepare_server_state_input_filepath_tensor_name: str
    prepare_output_filepath_tensor_name: str
    prepare_intermediate_state_output_filepath_tensor_name: str
    def __init__(self, prepare_server_state_input_filepath_tensor_name: _Optional[str] = ..., prepare_output_filepath_tensor_name: _Optional[str] = ..., prepare_intermediate_state_output_filepath_tensor_name: _Optional[str] = ...) -> None: ...

class ServerResultIORouter(_message.Message):
    __slots__ = ("result_intermediate_state_input_filepath_tensor_name", "result_aggregate_result_input_filepath_tensor_name", "result_server_state_output_filepath_tensor_name")
    RESULT_INTERMEDIATE_STATE_INPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    RESULT_AGGREGATE_RESULT_INPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    RESULT_SERVER_STATE_OUTPUT_FILEPATH_TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    result_intermediate_state_input_filepath_tensor_name: str
    result_aggregate_result_input_filepath_tensor_name: str
    result_server_state_output_filepath_tensor_name: str
    def __init__(self, result_intermediate_state_input_filepath_tensor_name: _Optional[str] = ..., result_aggregate_result_input_filepath_tensor_name: _Optional[str] = ..., result_server_state_output_filepath_tensor_name: _Optional[str] = ...) -> None: ...

class ServerAggregationConfig(_message.Message):
    __slots__ = ("intrinsic_uri", "intrinsic_args", "output_tensors", "inner_aggregations")
    class IntrinsicArg(_message.Message):
        __slots__ = ("input_tensor", "state_tensor")
        INPUT_TENSOR_FIELD_NUMBER: _ClassVar[int]
        STATE_TENSOR_FIELD_NUMBER: _ClassVar[int]
        input_tensor: _tensors_pb2.TensorSpecProto
        state_tensor: _tensors_pb2.TensorSpecProto
        def __init__(self, input_tensor: _Optional[_Union[_tensors_pb2.TensorSpecProto, _Mapping]] = ..., state_tensor: _Optional[_Union[_tensors_pb2.TensorSpecProto, _Mapping]] = ...) -> None: ...
    INTRINSIC_URI_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_ARGS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    INNER_AGGREGATIONS_FIELD_NUMBER: _ClassVar[int]
    intrinsic_uri: str
    intrinsic_args: _containers.RepeatedCompositeFieldContainer[ServerAggregationConfig.IntrinsicArg]
    output_tensors: _containers.RepeatedCompositeFieldContainer[_tensors_pb2.TensorSpecProto]
    inner_aggregations: _containers.RepeatedCompositeFieldContainer[ServerAggregationConfig]
    def __init__(self, intrinsic_uri: _Optional[str] = ..., intrinsic_args: _Optional[_Iterable[_Union[ServerAggregationConfig.IntrinsicArg, _Mapping]]] = ..., output_tensors: _Optional[_Iterable[_Union[_tensors_pb2.TensorSpecProto, _Mapping]]] = ..., inner_aggregations: _Optional[_Iterable[_Union[ServerAggregationConfig, _Mapping]]] = ...) -> None: ...
