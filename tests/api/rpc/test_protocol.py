"""The server as a client in another language sees it: through generated messages and the .proto file's comments."""

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import feedline
import feedline_server as fs
from feedline.v1 import feedline_pb2 as pb
from tests.folders import numbered_folder


def read_batches(channel, request):
    """The call that a generated stub makes, with protobuf's own codec."""
    codec = pb.ReadBatchesRequest.SerializeToString, pb.Chunk.FromString
    return channel.unary_stream("/feedline.v1.Feedline/ReadBatches", *codec)(request)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    pipeline = fs.Pipeline(fs.ImageFolder(numbered_folder(tmp_path_factory.mktemp("photos"), 40)), [fs.RandomCrop(8)])
    with fs.serve({"train": pipeline}) as server, feedline.connect(server.target) as client:
        client.server = server
        yield client


@pytest.fixture
def channel(client):
    with grpc.insecure_channel(client.server.target) as channel:
        yield channel


def test_a_batch_size_is_all_that_a_request_needs(client, channel):
    chunks = [c for c in read_batches(channel, pb.ReadBatchesRequest(batch_size=5)) if c.data]
    expected = next(client.stream(batch_size=5))
    assert [(array.name, array.dtype, array.shape) for array in chunks[0].headers[0].arrays] == [
        ("image", "uint8", [5, 8, 8, 3]),
        ("label", "int64", [5]),
    ]
    parts = (expected.ids, np.ones(5, np.uint8), expected.features, expected.labels)
    assert b"".join(chunk.data for chunk in chunks) == b"".join(part.tobytes() for part in parts)


@pytest.mark.parametrize(
    "fault",
    [
        {"batch_size": 0},
        {"pipeline": "other"},
        {"world_size": 0},
        {"rank": 1},
        {"remainder": 7},
        {"position": 40},
        {"position": 2**64 - 1},
        {"steps": 0},
        {"steps": 11},
    ],
)
def test_a_wrong_request_is_refused_and_the_server_goes_on(client, channel, fault):
    with pytest.raises(grpc.RpcError) as caught:
        list(read_batches(channel, pb.ReadBatchesRequest(**{"batch_size": 4} | fault)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(caught.value.trailing_metadata())["feedline-error"] == "invalid-request"
    assert client.peek().valid.all()


@pytest.mark.parametrize("service", ["", "feedline.v1.Feedline"])
def test_health_says_serving(channel, service):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert answer.status == answer.SERVING


def test_reflection_describes_the_service(channel):
    request = reflection_pb2.ServerReflectionRequest
    requests = [request(list_services=""), request(file_containing_symbol="feedline.v1.Feedline")]
    services, files = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
    assert {"feedline.v1.Feedline", "grpc.health.v1.Health"} <= {
        s.name for s in services.list_services_response.service
    }
    described = FileDescriptorProto.FromString(files.file_descriptor_response.file_descriptor_proto[0])
    assert {"ListPipelines", "ReadBatches"} <= {method.name for method in described.service[0].method}
