"""A device made of the protocol's field numbers and a plain HTTP library, and none of our code."""

import collections
import gzip
import http.client
import urllib.parse

POPULATION = "test/population"
PACKAGE = "type.googleapis.com/google.internal.federatedcompute.v1."

Reply = collections.namedtuple("Reply", "status headers body")


def field(number, data):
    """A short length-delimited field."""
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


def fields(data):
    """Field number to its last value: a number, or bytes."""
    found, at = {}, 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            value |= (data[at] & 127) << shift
            at, shift = at + 1, shift + 7
            if data[at - 1] < 128:
                return value

    while at < len(data):
        tag, value = varint(), varint()
        if tag & 7 == 2:
            value, at = data[at : at + value], at + value
        found[tag >> 3] = value
    return found


def text(data, *path):
    for number in path:
        data = fields(data)[number]
    return data.decode()


def unwrapped(reply, name):
    """The response within a finished Operation."""
    assert reply.status == 200
    operation = fields(reply.body)
    assert operation[3] == 1
    assert text(operation[2], 1) == f"{PACKAGE}{name}Metadata"
    assert text(operation[5], 1) == f"{PACKAGE}{name}Response"
    return fields(operation[5])[2]


def connect(url, tls=None):
    parts = urllib.parse.urlsplit(url)
    if parts.scheme == "https":
        return http.client.HTTPSConnection(parts.netloc, timeout=120, context=tls)
    return http.client.HTTPConnection(parts.netloc, timeout=120)


def request(method, url, body=None, headers=None, tls=None):
    connection = connect(url, tls)
    try:
        connection.request(method, "/" + url.split("/", 3)[3], body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def half_upload(device, upload):
    """Returns a connection that has sent all of an upload but its last byte."""
    connection = connect(device.url, device.tls)
    headers = {"Content-Length": str(len(upload))}
    connection.request("POST", f"/upload/v1/media/{device.resource}", upload[:-1], headers)
    return connection


class Device:
    def __init__(self, url, zipped=False, headers=None, tls=None):
        self.url, self.zipped, self.headers, self.tls = url, zipped, headers or {}, tls
        self.population = urllib.parse.quote(POPULATION, safe="")

    def post(self, path, body=b"", headers=None, query="%24alt=proto"):
        if self.zipped:
            body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
        headers = {**self.headers, **(headers or {})}
        return request("POST", f"{self.url}{path}?{query}", body, headers, self.tls)

    def check_in(self, body=b"", headers=None):
        reply = self.post(f"/v1/eligibilityevaltasks/{self.population}:request", body, headers)
        if reply.status == 200:
            self.session = text(reply.body, 2)
        return reply

    def task_call(self, verb, body=b""):
        path = f"/v1/populations/{self.population}/taskassignments/{self.session}:{verb}"
        return self.post(path, body)

    def ask(self):
        """Says whether it got a task."""
        self.check_in()
        reply = self.task_call("start", field(6, field(1, b"\x01")) if self.zipped else b"")
        response = fields(unwrapped(reply, "StartTaskAssignment"))
        assert list(response) in ([1], [2])
        if task := response.get(1):
            self.task, self.aggregation, self.authorization = task, text(task, 2), text(task, 6)
        return bool(task)

    def aggregation_call(self, token, verb, body=b""):
        return self.post(f"/v1/aggregations/{self.aggregation}/clients/{token}:{verb}", body)

    def start_upload(self):
        reply = self.aggregation_call(self.authorization, "startdataupload")
        if reply.status == 200:
            response = unwrapped(reply, "StartAggregationDataUpload")
            self.resource, self.token = text(response, 2, 2), text(response, 3)
        return reply

    def upload(self, body, headers=None):
        return self.post(f"/upload/v1/media/{self.resource}", body, headers, "upload_protocol=raw")

    def submit(self, resource=None):
        body = field(3, (resource or self.resource).encode())
        return self.aggregation_call(self.token, "submit", body)

    def abort(self):
        return self.aggregation_call(self.token, "abort")

    def ready(self, upload=None):
        """Goes as far as the upload's slot, or with an upload, as far as the submit."""
        assert self.ask()
        assert self.start_upload().status == 200
        assert upload is None or self.upload(upload).status == 200
        return self
