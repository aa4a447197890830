"""Pydantic's types and options, each with a JSON value that Pydantic accepts for it."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar

import annotated_types
import openai
import pydantic as p
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict

T = TypeVar("T")


def field(kind, **options):
    return Annotated[kind, Field(**options)]


def model(name, config=None, /, **fields):
    return p.create_model(name, __config__=config, **fields)


Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "grün", "ODD": 'a "b"\\c'})
Level = enum.IntEnum("Level", {"LOW": -1, "HIGH": 10})
Mixed = enum.Enum("Mixed", {"A": 1.5, "B": "b", "C": None})
Point = model("Point", x=float, y=float)
Cat = model("Cat", kind=Literal["cat"], lives=field(int, ge=1, le=9))
Dog = model("Dog", kind=Literal["dog", "puppy"], is_good=bool)
Eel = model("Eel", kind=(Literal["eel"], "eel"), volts=(int, 0))
BlackCat = model("BlackCat", kind=Literal["cat"], colour=Literal["black"])
WhiteCat = model("WhiteCat", kind=Literal["cat"], colour=Literal["white"], name=str)
Json = TypeAliasType("Json", "dict[str, Json] | list[Json] | str | int | None")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Tree(BaseModel):
    label: Colour
    children: list["Tree"] = Field(max_length=2)


class Link(BaseModel):
    item: int
    next: "Link | None" = None


class Folder(BaseModel):
    files: list["File"]


class File(BaseModel):
    name: str
    parent: Folder | None


class Sum(BaseModel):
    op: Literal["+"]
    terms: list[Annotated["Sum | Number", Field(discriminator="op")]] = Field(max_length=2)


class Number(BaseModel):
    op: Literal["n"]
    n: int


class Page(BaseModel, Generic[T]):
    items: list[T]
    total: p.NonNegativeInt


class Point3(Point):
    """A point in space, with a "quoted" <description>."""

    z: float = Field(0, title="Height", examples=[1.5], deprecated="Use y.")


class Extras(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int]
    name: str


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Span(NamedTuple):
    start: int
    end: int = 0


@dataclasses.dataclass
class Box:
    width: float
    tags: list[str] = dataclasses.field(default_factory=list)


def extra(kind, **keywords):
    return field(kind, json_schema_extra=keywords)


def tagged(value):
    return value["kind"]


UUID4 = "9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f"
CAT, DOG = {"kind": "cat", "lives": 9}, {"kind": "puppy", "is_good": True}
CASES = {
    "str": (str, 'a "b"\n\\ </parameter> 🦜'),
    "int": (int, -12),
    "float": (float, 1.5e-7),
    "bool": (bool, False),
    "None": (None, None),
    "Any": (Any, {"a": [1, None]}),
    "bytes": (bytes, "raw"),
    "complex": (complex, "1+2j"),
    "Decimal": (decimal.Decimal, "-1.50"),
    "condecimal": (p.condecimal(ge=0, max_digits=5, decimal_places=2), "123.45"),
    "Fraction": (fractions.Fraction, "1/3"),
    "StrictInt": (p.StrictInt, 0),
    "PositiveInt": (p.PositiveInt, 1),
    "NegativeInt": (p.NegativeInt, -1),
    "NonPositiveFloat": (p.NonPositiveFloat, -0.25),
    "PositiveFloat": (p.PositiveFloat, 0.001),
    "FiniteFloat": (p.FiniteFloat, 3.0),
    "int between": (field(int, gt=-7, lt=1234), 1233),
    "int multiple": (field(int, ge=0, le=100, multiple_of=5), 85),
    "int64": (field(int, ge=-(2**63), le=2**63 - 1), 1700000000000),
    "float between": (field(float, gt=-1.5, lt=2.25), 2.2),
    "probability": (field(float, ge=0, le=1), 0.95),
    "cents": (field(float, multiple_of=0.01), 19.99),
    "Interval": (Annotated[float, annotated_types.Interval(gt=0, le=0.5)], 0.5),
    "ByteSize": (p.ByteSize, "1.5 GB"),
    "length": (field(str, min_length=2, max_length=5), "héllo"),
    "long limit": (field(str, max_length=100_000), "short"),
    "anchored pattern": (field(str, pattern=r"^[A-Z]{2}-\d{3}$"), "NO-123"),
    "loose pattern": (field(str, pattern="at"), "a cat sat"),
    "pattern and length": (p.constr(pattern=r"^[a-z]+(-[a-z]+)*$", max_length=8), "ab-cd"),
    "pattern with classes": (field(str, pattern=r"^\p{Lu}\w*\s\S+$"), "Éa b"),
    "pattern with lookahead": (field(str, pattern=re.compile(r"^(?=.*\d)[a-z\d]{4,6}$")), "ab1c"),
    "pattern with backreference": (field(str, pattern=re.compile(r"^(.)\1$")), "aa"),
    "StringConstraints": (Annotated[str, p.StringConstraints(to_lower=True, min_length=1)], "x"),
    "Pattern": (re.Pattern, "a+"),
    "SecretStr": (p.SecretStr, "hidden"),
    "Base64Str": (p.Base64Str, "aGk="),
    "Base64UrlBytes": (p.Base64UrlBytes, "aGk="),
    "Json": (p.Json[list[int]], "[1]"),
    "ImportString": (p.ImportString, "math.pi"),
    "date": (datetime.date, "2024-02-29"),
    "PastDate": (p.PastDate, "1999-12-31"),
    "time": (datetime.time, "23:59:01Z"),
    "datetime": (datetime.datetime, "2026-01-02T03:04:05.678+01:00"),
    "AwareDatetime": (p.AwareDatetime, "2026-01-02T03:04:05Z"),
    "timedelta": (datetime.timedelta, "P3DT12H30M"),
    "ZoneInfo": (zoneinfo.ZoneInfo, "UTC"),
    "UUID": (uuid.UUID, UUID4),
    "UUID4": (p.UUID4, UUID4),
    "Path": (pathlib.Path, "a/b.txt"),
    "DirectoryPath": (p.DirectoryPath, "."),
    "AnyUrl": (p.AnyUrl, "ftp://example.com/a"),
    "HttpUrl": (p.HttpUrl, "https://example.com/a?b=c#d"),
    "PostgresDsn": (p.PostgresDsn, "postgres://user@example.com:5432/db"),
    "EmailStr": (p.EmailStr, "a.b+c@example.com"),
    "NameEmail": (p.NameEmail, "Some One <one@example.com>"),
    "IPv4Address": (ipaddress.IPv4Address, "192.0.2.1"),
    "IPv6Address": (ipaddress.IPv6Address, "2001:db8::1"),
    "IPv4Network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "IPvAnyAddress": (p.IPvAnyAddress, "::1"),
    "IPvAnyInterface": (p.IPvAnyInterface, "192.0.2.1/24"),
    "Literal": (Literal["only"], "only"),
    "Literals": (Literal["a", "ab", "", 3, True] | None, "ab"),
    "Enum": (Colour, 'a "b"\\c'),
    "IntEnum": (Level, -1),
    "mixed Enum": (Mixed, None),
    "large Enum": (enum.Enum("Code", {f"C{n}": f"code-{n}" for n in range(900)}), "code-899"),
    "described Enum": (field(Colour, description="The paint."), "grün"),
    "list": (list, [1, "a", {}]),
    "list of int": (list[int], [1, 2, 3]),
    "conlist": (p.conlist(str, min_length=2, max_length=3), ["a", "b"]),
    "matrix": (list[list[float]], [[1.5], []]),
    "Sequence": (Sequence[Point], [{"x": 1, "y": 2}]),
    "deque": (collections.deque[bool], [True]),
    "set": (set[str], ["a", "b"]),
    "frozenset of Enum": (frozenset[Colour], ["grün", "red"]),
    "conset": (p.conset(int, min_length=1, max_length=1), [4]),
    "tuple": (tuple[int, str, bool], [1, "a", True]),
    "empty tuple": (tuple[()], []),
    "open tuple": (tuple[int, ...], [1, 2]),
    "NamedTuple": (Span, [1]),
    "dict": (dict, {"a": {"b": 1}}),
    "dict of int": (dict[str, int], {"a": 1, "b c": 2}),
    "int keys": (dict[int, str], {"1": "a"}),
    "Enum keys": (dict[Colour, float], {"red": 1}),
    "Literal keys": (dict[Literal["a", "b"], bool], {"b": True}),
    "UUID keys": (dict[uuid.UUID, int], {UUID4: 1}),
    "pattern keys": (dict[field(str, pattern="^x_"), int], {"x_a": 1}),
    "short keys": (dict[field(str, max_length=3), int], {"abc": 1}),
    "sized dict": (field(dict[str, bool], min_length=1, max_length=2), {"a": True}),
    "Mapping": (Mapping[str, list[Point]], {"a": []}),
    "Counter": (collections.Counter[str], {"a": 2}),
    "OrderedDict": (collections.OrderedDict[str, str | None], {"a": None}),
    "TypedDict": (Movie, {"title": "Up"}),
    "dataclass": (Box, {"width": 2, "tags": ["a"]}),
    "optional": (int | None, None),
    "optional str": (str | None, "None"),
    "scalars": (int | str | bool, "12"),
    "number or list": (float | list[float], [1]),
    "bounded union": (field(int, le=5) | field(str, min_length=3) | None, "123"),
    "date or datetime": (datetime.date | datetime.datetime, "2026-01-02"),
    "union of models": (Cat | Dog | Point, DOG),
    "discriminated": (field(Cat | Dog, discriminator="kind"), CAT),
    "discriminated with defaults": (field(Cat | Eel, discriminator="kind"), {"kind": "eel"}),
    "discriminated twice": (
        field(field(BlackCat | WhiteCat, discriminator="colour") | Dog, discriminator="kind"),
        {"kind": "cat", "colour": "white", "name": "Snow"},
    ),
    "discriminated by a function": (
        Annotated[Annotated[Cat, p.Tag("cat")] | Annotated[Dog, p.Tag("puppy")], p.Discriminator(tagged)],
        DOG,
    ),
    "list of discriminated": (list[field(Cat | Dog, discriminator="kind")], [CAT, DOG]),
    "recursive": (Tree, {"label": "red", "children": [{"label": "red", "children": []}]}),
    "linked": (Link, {"item": 1, "next": {"item": 2}}),
    "mutually recursive": (File, {"name": "a", "parent": {"files": [{"name": "b", "parent": None}]}}),
    "recursive union": (Sum, {"op": "+", "terms": [{"op": "n", "n": 1}, {"op": "+", "terms": []}]}),
    "recursive alias": (Json, {"a": [1, {"b": None}]}),
    "generic alias": (Pair[int], [1, 2]),
    "JsonValue": (p.JsonValue, [1.5, "a"]),
    "NewType": (NewType("UserId", int), 7),
    "generic": (Page[Point], {"items": [{"x": 0, "y": 0}], "total": 1}),
    "inherited": (Point3, {"x": 1, "y": 2, "z": 3}),
    "RootModel": (p.RootModel[list[Colour]], ["red"]),
    "empty model": (model("Empty"), {}),
    "forbidden extras": (model("Closed", ConfigDict(extra="forbid"), a=(int, 1)), {}),
    "typed extras": (Extras, {"name": "a", "more": 1}),
    "aliases": (
        model("Aliased", a=field(int, alias="$ref"), b=field(str, alias="größe/~")),
        {"$ref": 1, "größe/~": ""},
    ),
    "camel case": (model("Camel", ConfigDict(alias_generator=to_camel), first_name=str), {"firstName": "A"}),
    "keywords as names": (
        model("Keywords", type=str, properties=int, required=bool, default=None, enum=list[int]),
        {"type": "a", "properties": 1, "required": True, "default": None, "enum": []},
    ),
    "many defaults": (model("Wide", **{f"f{n}": (int | None, None) for n in range(80)}), {"f3": 1, "f79": None}),
    "SkipJsonSchema": (int | SkipJsonSchema[None], 1),
    "WithJsonSchema": (Annotated[str, p.WithJsonSchema({"type": "string", "format": "hostname"})], "a.example"),
    "extra annotations": (extra(int, **{"x-order": 1, "readOnly": True, "$comment": "c"}), 1),
    "extra not": (extra(str, **{"not": {"enum": ["", "none"]}}), "some"),
    "extra contains": (extra(list[int], contains={"const": 1}), [2, 1]),
    "extra condition": (
        extra(Movie, **{"if": {"properties": {"title": {"const": "a"}}}, "then": {"required": ["year"]}}),
        {"title": "a", "year": 1},
    ),
    "extra dependency": (extra(dict[str, int], dependentRequired={"a": ["b"]}), {"a": 1, "b": 2}),
}


def pydantic_schemas():
    """Yields a name, the schema of an object whose `value` has the type, and an example of such an object."""
    for name, (kind, example) in CASES.items():
        answer = model("Answer", value=kind)
        answer.model_validate_json(json.dumps({"value": example}))
        yield f"pydantic {name}", answer.model_json_schema(), {"value": example}
        # The SDK closes all objects and requires all of their properties, so the example may not fit.
        closed = openai.pydantic_function_tool(answer)["function"]["parameters"]
        yield f"openai {name}", closed, {"value": example}
