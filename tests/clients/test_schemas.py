"""At temperature 1, every finished output validates against the JSON schema of its Pydantic model."""

import datetime
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field

Word = Annotated[str, Field(min_length=1, max_length=12)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Person(BaseModel):
    name: str
    age: int


class Bounds(Closed):
    percent: int = Field(ge=0, le=100, multiple_of=5)
    ratio: float = Field(gt=-1.5, lt=2.25)


class Paint(Closed):
    colour: Colour
    finish: Literal["matte", "gloss", 3] | None


class Nested(Closed):
    paint: Paint
    bounds: Bounds


class Maybe(Closed):
    note: Word | None
    value: bool | Colour | None = None


class Lists(Closed):
    words: list[Word] = Field(min_length=2, max_length=3)
    pair: tuple[bool, Colour]


class Times(Closed):
    day: datetime.date
    moment: datetime.datetime


class Identifiers(Closed):
    key: uuid.UUID
    address: ipaddress.IPv4Address


class Pattern(Closed):
    code: str = Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    is_good: bool


class Pet(Closed):
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(Closed):
    label: Colour
    children: list["Tree"] = Field(max_length=1)


class Flags(Closed):
    flags: dict[str, bool] = Field(max_length=2)


@pytest.mark.parametrize(
    "model", [Person, Bounds, Paint, Nested, Maybe, Lists, Times, Identifiers, Pattern, Pet, Tree, Flags]
)
def test_finished_outputs_validate(client, model):
    schema = model.model_json_schema()
    answer = client.chat.completions.create(
        model="test",
        messages=[{"role": "user", "content": f"Write a short example of a {model.__name__} in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": model.__name__, "schema": schema}},
        temperature=1,
        seed=1,
        n=12,
        max_tokens=200,
    )
    finished = [choice.message.content for choice in answer.choices if choice.finish_reason == "stop"]
    assert len(finished) >= 4
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
