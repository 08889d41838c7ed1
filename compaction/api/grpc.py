"""The gRPC door: bytes to requests, and errors to statuses."""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf import any_pb2, message_factory
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from compaction.core.errors import DOMAIN, STREAM_OPEN, CompactionError, InvalidRequestError
from compaction.service.service import Service
from compaction.v1 import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["CompactionService"]
# A status travels twice in the trailers, percent-encoded, and clients drop trailers past 8 KiB.
_MESSAGE_BYTES = 1400

RpcContext = grpc.aio.ServicerContext[bytes, Message]


def handlers(service: Service) -> grpc.GenericRpcHandler:
    """Each RPC of the contract goes to the Service method of the same name."""
    found: dict[str, Any] = {}
    for rpc in SERVICE.methods:
        method = getattr(service, re.sub(r"(?<=.)([A-Z])", r"_\1", rpc.name).lower())
        kind = message_factory.GetMessageClass(rpc.input_type)
        found[rpc.name] = (_streaming if rpc.server_streaming else _unary)(method, kind, service)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, found)


def _unary(method: Callable[[Any], Any], kind: type[Message], service: Service) -> Any:
    async def handle(data: bytes, context: RpcContext) -> Any:
        try:
            return await method(_parse(kind, data))
        except Exception as error:
            await abort(context, service.metrics.failed(error))

    return grpc.unary_unary_rpc_method_handler(handle, response_serializer=_serialize)


def _streaming(method: Callable[[Any], Any], kind: type[Message], service: Service) -> Any:
    async def handle(data: bytes, context: RpcContext) -> AsyncIterator[Message]:
        try:
            await context.send_initial_metadata(((STREAM_OPEN, "1"),))
            async for response in method(_parse(kind, data)):
                yield response
        except Exception as error:
            await abort(context, service.metrics.failed(error))

    return grpc.unary_stream_rpc_method_handler(handle, response_serializer=_serialize)


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _parse(kind: type[Message], data: bytes) -> Message:
    """A field that this server does not know may be one that would change the result."""
    try:
        request = kind.FromString(data)
    except DecodeError as error:
        raise InvalidRequestError(f"The request is not a valid {kind.__name__}: {error}") from None
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        unknown = next(_unknown_fields(kind.FromString(data)), "a field")
        raise InvalidRequestError(f"This server does not know {unknown}. Is the client newer?")
    return request


def _unknown_fields(message: Message) -> Iterator[str]:
    for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
        yield f"field {unknown.field_number} of {message.DESCRIPTOR.name}"
    for field, value in message.ListFields():
        if field.message_type:
            children = [value] if isinstance(value, Message) else value
            for child in filter(lambda item: isinstance(item, Message), children):
                yield from _unknown_fields(child)


async def abort(context: RpcContext, error: CompactionError) -> NoReturn:
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN))
    text = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    code = grpc.StatusCode[error.code]
    status = rpc_status.to_status(
        status_pb2.Status(code=code.value[0], message=text, details=[detail])
    )
    await context.abort(status.code, status.details, status.trailing_metadata)
