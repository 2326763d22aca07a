"""Reads a struct in Thrift's compact protocol, as Parquet's page headers are. Arrow does not show those."""

from typing import Any, BinaryIO

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 12


def read_struct(stream: BinaryIO) -> dict[int, Any]:
    """Returns the numbers, booleans and structs by their field's id. Raises a ValueError at a list or a map."""
    fields: dict[int, Any] = {}
    number = 0
    while head := _byte(stream):
        step, kind = divmod(head, 16)
        number = number + step if step else _signed(stream)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in (_I16, _I32, _I64):
            fields[number] = _signed(stream)
        elif kind == _STRUCT:
            fields[number] = read_struct(stream)
        elif kind in (_BYTE, _DOUBLE, _BINARY):
            stream.seek(_unsigned(stream) if kind == _BINARY else 8 if kind == _DOUBLE else 1, 1)
        else:
            raise ValueError(f"a page's header has a field of the type {kind}")
    return fields


def _byte(stream: BinaryIO) -> int:
    if not (read := stream.read(1)):
        raise ValueError("a page's header is cut off")
    return read[0]


def _unsigned(stream: BinaryIO) -> int:
    number = shift = 0
    while (byte := _byte(stream)) >= 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def _signed(stream: BinaryIO) -> int:
    number = _unsigned(stream)
    return number >> 1 ^ -(number & 1)
