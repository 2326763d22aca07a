"""Every call of the protocol, made without Feedline's client."""

from contextlib import suppress

import grpc

import feedline_server as fs
from feedline._transport.channels import SERVICE
from feedline.v1 import feedline_pb2 as pb
from feedline_server.host.tensorflow import import_tensorflow

METHODS = [method.name for method in SERVICE.methods]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


def endless(rank, world_size):
    return import_tensorflow().data.Dataset.counter().map(lambda number: {"x": number})


def pipelines(folder):
    photos = fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)])
    return {"train": photos, "hidden": photos, "live": fs.Pipeline(fs.LiveDataset(endless))}


def good_request(method, pipeline="train"):
    item = pb.Column(values=[pb.Column.Value(text="class0/0000.png")])
    return {
        "ListPipelines": pb.ListPipelinesRequest(),
        "ReadBatches": pb.ReadBatchesRequest(pipeline=pipeline, batch_size=2),
        "LoadBatch": pb.LoadBatchRequest(pipeline=pipeline, rows=1, columns=[item]),
        "ReadLive": pb.ReadLiveRequest(pipeline="live" if pipeline == "train" else pipeline, batch_size=2, batches=1),
        "ReadLabels": pb.ReadLabelsRequest(pipeline=pipeline),
        "GetKeys": pb.GetKeysRequest(pipeline=pipeline, ids=[0]),
        "EndStream": pb.EndStreamRequest(pipeline=pipeline),
        "GetStatus": pb.GetStatusRequest(pipeline=pipeline),
    }[method]


def start(channel, method, *requests, token=None):
    """Any kind of method can be called as if both sides streamed."""
    bodies = [request if isinstance(request, bytes) else request.SerializeToString() for request in requests]
    path = method if method.startswith("/") else f"/{SERVICE.full_name}/{method}"
    metadata = () if token is None else (("authorization", f"Bearer {token}"),)
    return channel.stream_stream(path)(iter(bodies), timeout=60, metadata=metadata)


def outcome(call):
    """The name of its status, the details, and the responses."""
    responses = []
    with suppress(grpc.RpcError):
        responses.extend(call)
    return call.code().name, call.details(), responses


def ask(channel, method, *requests, token=None):
    return outcome(start(channel, method, *requests, token=token))
