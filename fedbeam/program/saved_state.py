"""Lets TFF's FileProgramStateManager save tuples and dicts, and so any learning process's state.

It saves a tf.Module, which wraps each container in a proxy. TensorFlow 2.14 then asks whether the
proxy follows its tracing protocol, and with typing-extensions 4.6 or later that question raises.
Beam needs the later versions.
"""

from typing import Any

import tensorflow as tf


def mend_saving() -> None:
    """Makes the answer a yes, and traces what the proxy wraps, as TensorFlow does after a no."""
    from tensorflow.core.function import trace_type
    from tensorflow.python.trackable import data_structures

    def tracing_type(proxy: Any, context: Any) -> Any:
        return trace_type.from_value(proxy.__wrapped__, context)

    for proxy_class in (data_structures._TupleWrapper, data_structures._DictWrapper):
        proxy_class.__tf_tracing_type__ = tracing_type
        tf.types.experimental.SupportsTracingProtocol.register(proxy_class)
