"""What a server and its clients agree on: the Federated Compute protocol, and a model run's."""

import re

from google.protobuf.message import Message

from fedbeam.errors import UsageError
from fedbeam.protos import devices_pb2 as pb

CHECK_IN = "/v1/eligibilityevaltasks/{population}:request"
REPORT_ELIGIBILITY = "/v1/populations/{population}/eligibilityevaltasks/{session}:reportresult"
START_TASK = "/v1/populations/{population}/taskassignments/{session}:start"
START_TASKS = "/v1/populations/{population}/taskassignments/{session}:performmultiple"
REPORT_TASK = "/v1/populations/{population}/taskassignments/{session}:reportresult"
START_UPLOAD = "/v1/aggregations/{aggregation}/clients/{token}:startdataupload"
UPLOAD = "/upload/v1/media/{resource}"
SUBMIT = "/v1/aggregations/{aggregation}/clients/{token}:submit"
ABORT = "/v1/aggregations/{aggregation}/clients/{token}:abort"

_SECURE = "/v1/secureaggregations/{aggregation}/clients/{token}"
START_SECURE, ADVERTISE_KEYS = f"{_SECURE}:start", f"{_SECURE}:advertisekeys"
SHARE_KEYS, SUBMIT_MASKED = f"{_SECURE}:sharekeys", f"{_SECURE}:submit"
UNMASK, ABORT_SECURE = f"{_SECURE}:unmask", f"{_SECURE}:abort"
OPERATIONS = "operations/"
"""How the name of an operation begins. A device polls it at /v1/{name}."""
OK, CANCELLED, ABORTED, INTERNAL = 0, 1, 10, 13  # Values of google.rpc.Code.

MODEL = "/v1/model"
MODEL_CONFIG = "/v1/config"
MODEL_UPLOAD = "/v1/rounds/{round}/uploads/{client}"
MODEL_SUFFIX = ".safetensors"
"""What follows the client's name in the name of its stored upload."""
ROUND_HEADER = "Fedbeam-Round"
ROUND_ID_HEADER = "Fedbeam-Round-Id"
"""Names the run and the files that a round sent. An upload that echoes it must match."""

API_KEY_HEADER = "x-goog-api-key"
PHASE_HEADER = "Fedbeam-Phase"
"""Our addition to downloads: the server's phase decides how an upload names secure tensors."""
PROTOBUF, OCTETS, GZIP_SUFFIX = "application/x-protobuf", "application/octet-stream", "+gzip"
GZIP = pb.RESOURCE_COMPRESSION_FORMAT_GZIP

_NAME = re.compile(r"\w+(/\w+)*", re.ASCII)
_API_KEY = re.compile(r"[!-~]{1,1024}")


def check_name(kind: str, name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r} is no {kind} name. Use letters, digits and underscores, in parts joined "
            "by /, such as my_app/keyboard."
        )
    return name


def check_api_key(key: str, what: str = "The API key") -> str:
    if not _API_KEY.fullmatch(key):
        raise UsageError(
            f"{what} is empty or cannot go in a header. Use one line of 1 to 1,024 ASCII "
            "characters with no spaces, such as the output of `openssl rand -hex 32`."
        )
    return key


def finished_operation(response: Message, metadata: Message) -> pb.Operation:
    return pb.Operation(done=True, response=packed(response), metadata=packed(metadata))


def retry_window(shortest: float) -> pb.RetryWindow:
    return pb.RetryWindow(delay_min=duration(shortest), delay_max=duration(2 * shortest))


def seconds(length: pb.Duration) -> float:
    return length.seconds + length.nanos / 1e9


def duration(length: float) -> pb.Duration:
    return pb.Duration(seconds=int(length), nanos=int(length % 1 * 1e9))


def packed(message: Message) -> pb.Any:
    type_url = f"type.googleapis.com/{message.DESCRIPTOR.full_name}"
    return pb.Any(type_url=type_url, value=message.SerializeToString())
