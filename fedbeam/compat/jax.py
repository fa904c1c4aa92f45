"""The private parts of JAX and TensorFlow that let a TensorFlow graph run a JAX program."""

from collections.abc import Sequence

import tensorflow as tf

# TensorFlow 2.14 writes this version of `XlaCallModule`, and later ones still read it.
_CALL_VERSION = 6


def stablehlo_of(hlo: bytes) -> tuple[str, bytes]:
    """Returns a serialized `HloModuleProto` as text, and as a module for `call_module`."""
    from jax.interpreters import mlir
    from jaxlib import xla_client
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import func, stablehlo

    computation = xla_client.XlaComputation(hlo)
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(xla_client._xla.mlir.xla_computation_to_mlir_module(computation))
        main = ir.SymbolTable(module.operation)["main"]
        returned = list(main.entry_block.operations)[-1]
        # HLO returns its results as one tuple, but the op needs them separately.
        if ir.TupleType.isinstance(returned.operands[0].type):
            whole, count = returned.operands[0], ir.TupleType(returned.operands[0].type).num_types
            with ir.InsertionPoint(returned):
                parts = [stablehlo.GetTupleElementOp(whole, at).result for at in range(count)]
                func.ReturnOp(parts)
            returned.operation.erase()
            signature = ir.FunctionType.get(main.type.inputs, [part.type for part in parts])
            main.attributes["function_type"] = ir.TypeAttr.get(signature)
        code = mlir.module_to_bytecode(module)
    oldest = stablehlo.get_minimum_version()
    return computation.as_hlo_text(), xla_client._xla.mlir.serialize_portable_artifact(code, oldest)


def call_module(
    module: bytes, arguments: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Adds to the graph an `XlaCallModule` op that runs the module on the CPU."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.call_module(
        list(arguments),
        version=_CALL_VERSION,
        module=module,
        Tout=[spec.dtype for spec in results],
        Sout=[spec.shape for spec in results],
        platforms=["CPU"],
    )
