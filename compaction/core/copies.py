"""Copies of protobuf messages."""

from typing import TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


def copied(message: M) -> M:
    """`copy.copy` serializes the message and parses it again, which takes six times as long."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
