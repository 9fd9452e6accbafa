"""What zod and pydantic write for ordinary types, held to by a model that would say anything.

zod_schemas.json has the output of zod 4's `toJSONSchema`.
"""

import datetime
import enum
import fractions
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from moeray import InvalidRequest
from tests.support.local import local_server

pytestmark = pytest.mark.slow

ZOD = json.loads(pathlib.Path(__file__).with_name("zod_schemas.json").read_text())
# Earlier versions wrote these.
ZOD["email with lookaheads"] = {
    "type": "string",
    "format": "email",
    "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9]+\.)+[a-z]{2,}$",
}
ZOD["decimal with a lookahead"] = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
ZOD["a property named like a keyword"] = {
    "type": "object",
    "properties": {"not": {}, "format": {"const": {"format": "path"}}},
    "required": ["format"],
    "additionalProperties": False,
}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    tame: bool


PYDANTIC = [
    dict[Colour, bool],
    dict[Literal["a", "b"], bool],
    dict[uuid.UUID, bool],
    dict[datetime.date, bool],
    set[Colour],
    Annotated[frozenset[Literal[1, 2, 3]], pydantic.Field(min_length=2)],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    pydantic.UUID4,
    pydantic.IPvAnyAddress,
    pydantic.Base64Bytes,
    pydantic.SecretStr,
    pathlib.Path,
    bytes,
    Annotated[
        fractions.Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})
    ],
]


@pytest.fixture(scope="module")
def answers(folder):
    def sample(schema):
        ending = {
            server.router.generation.input_processor.tokenizer.encode_marker(c)[0]: 3
            for c in '"}]@b'
        }
        options = {"n": 8, "temperature": 1, "seed": 0, "max_tokens": 120, "logit_bias": ending}
        made = server.generate_many(text="a", json_schema=schema, **options)
        texts = [answer.text for answer in made if answer.finish_reason == "stop"]
        assert texts
        return texts

    with local_server(folder) as server:
        yield sample


@pytest.mark.parametrize("name", ZOD)
def test_zod(answers, name):
    for text in answers(ZOD[name]):
        jsonschema.validate(json.loads(text), ZOD[name])


@pytest.mark.parametrize("kind", PYDANTIC, ids=range(len(PYDANTIC)))
def test_pydantic(answers, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in answers(adapter.json_schema()):
        jsonschema.validate(json.loads(text), adapter.json_schema())
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems"),
        ({"type": "string", "format": "jwt"}, "jwt"),
        ({"type": "object", "propertyNames": {"not": {"const": "a"}}}, "propertyNames"),
        ({"type": "object", "propertyNames": 5}, "propertyNames"),
        ({"oneOf": [{"type": "number"}, {"minimum": 1}]}, "oneOf"),
    ],
)
def test_what_cannot_be_held_to_is_refused_by_name(answers, schema, keyword):
    with pytest.raises(InvalidRequest, match=keyword):
        answers(schema)


def test_a_set_comes_in_any_order_and_large_integers_stay_whole(answers):
    pair = pydantic.TypeAdapter(set[Colour]).json_schema() | {"minItems": 2}
    assert '["blue", "red"]' in answers(pair)
    large = {"type": "integer", "minimum": 10**17, "maximum": 2**63 - 1}
    assert all(10**17 <= int(text) < 2**63 for text in answers(large))
