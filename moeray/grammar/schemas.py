"""Rewrites what zod and pydantic put into JSON schemas into keywords that llguidance has.

A rewritten schema never allows a value that the original does not. What has no such rewriting is
left as it is, and llguidance then refuses it by name.
"""

from contextlib import suppress
from functools import reduce
from itertools import permutations
from operator import getitem
from typing import Any

Schema = dict[str, Any]

# The keywords that hold a schema or a list of them, and those that hold schemas by name.
_NESTED = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
)
_NAMED = "properties", "patternProperties", "$defs", "definitions"
_ANNOTATIONS = {"title", "description", "$comment", "examples", "default"}

_BUILT_IN_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
_ANY_TEXT_FORMATS = {"binary", "password", "path", "file-path", "directory-path"}
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_OTHER_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID.format(version)} for version in range(1, 9)},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# How those libraries' patterns begin, and the same condition without a lookahead.
_LOOKAHEADS: dict[str, Schema] = {
    r"^(?!\.)(?!.*\.\.)": {"pattern": r"^[^.]+(\.[^.]+)*$"},  # an email address
    r"^(?=.{1,253}\.?$)": {"minLength": 1, "maxLength": 253},  # a host name
    r"^(?!^[-+.]*$)": {"pattern": "[^-+.]"},  # a decimal
}
_KEY_FORMATS = {
    "uuid": _UUID.format("[1-8]"),
    "date": "^([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)$",
}
_LARGEST_BOUND = 10**18
_MAX_SET_MEMBERS = 6  # every subset is written out, in every order


def rewrite_schema(root: Schema) -> Schema:
    """Returns `root` with each of its subschemas rewritten."""
    rewritten: Schema = _rewrite(root, root)
    return rewritten


def _rewrite(schema: Any, root: Schema) -> Any:
    if isinstance(schema, list):
        return [_rewrite(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema is not root and schema.get("not") in ({}, True):
        return False
    schema = dict(schema)
    for keyword in schema.keys() & _NESTED:
        schema[keyword] = _rewrite(schema[keyword], root)
    for keyword in schema.keys() & _NAMED:
        if isinstance(named := schema[keyword], dict):
            schema[keyword] = {name: _rewrite(each, root) for name, each in named.items()}
    # A keyword with a value of the wrong type stays as it is, for llguidance to name.
    for rule in (
        _rewrite_property_names,
        _rewrite_unique_items,
        _rewrite_tagged_union,
        _rewrite_format,
        _rewrite_lookahead,
        _rewrite_huge_bounds,
    ):
        with suppress(AttributeError, LookupError, TypeError):
            schema = rule(schema, root)
    return schema


def _rewrite_property_names(schema: Schema, root: Schema) -> Schema:
    """Turns a condition on an object's keys into its properties, or into a pattern for them."""
    if "propertyNames" not in schema:
        return schema
    names = _resolve(schema["propertyNames"], root)
    rest = _without(schema, "propertyNames")
    if names.get("type", "string") != "string":
        return schema
    names = _without(names, "type")
    if not names:
        return rest
    if rest.get("properties") or rest.get("patternProperties"):
        return schema
    values = rest.get("additionalProperties", True)
    closed = rest | {"additionalProperties": False}
    members = _members(names)
    if members is not None:
        return closed | {"properties": dict.fromkeys(members, values)}
    if names.keys() <= {"minLength", "maxLength"}:
        pattern = f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    elif names.keys() == {"format"} and names["format"] in _KEY_FORMATS:
        pattern = _KEY_FORMATS[names["format"]]
    elif names.keys() <= {"pattern", "format"}:  # see `_rewrite_format`
        pattern = names["pattern"]
    else:
        return schema
    return closed | {"patternProperties": {pattern: values}}


def _rewrite_unique_items(schema: Schema, root: Schema) -> Schema:
    """Turns a set of a few possible members into the list of its subsets."""
    if "uniqueItems" not in schema:
        return schema
    rest = _without(schema, "uniqueItems")
    if not schema["uniqueItems"] or schema.get("maxItems") in (0, 1):
        return rest
    members = _members(_without(_resolve(schema["items"], root), "type"))
    if members is None or len(members) > _MAX_SET_MEMBERS:
        return schema
    sizes = range(len(members) + 1)
    subsets = [list(subset) for size in sizes for subset in permutations(members, size)]
    return _with_condition(rest, {"enum": subsets})


def _rewrite_tagged_union(schema: Schema, root: Schema) -> Schema:
    """Requires the tag in each option. A default makes it optional, so the options overlap."""
    if not schema.keys() >= {"oneOf", "discriminator"}:
        return schema
    tagged = {"required": [schema["discriminator"]["propertyName"]]}
    options = [{"allOf": [option, tagged]} for option in schema["oneOf"]]
    return _with_condition(_without(schema, "oneOf"), {"anyOf": options})


def _rewrite_format(schema: Schema, root: Schema) -> Schema:
    """Replaces a format that llguidance lacks. zod sends a pattern beside each of its own."""
    name = schema.get("format")
    if name is None:
        return schema
    if name == "duration" and "(?" in schema.get("pattern", ""):  # zod's allows all of that format
        return _without(schema, "pattern") if schema["pattern"].startswith("^P(?:") else schema
    if name in _BUILT_IN_FORMATS:
        return schema
    rest = _without(schema, "format")
    if name in _ANY_TEXT_FORMATS or any("pattern" in s for s in (rest, *rest.get("allOf", []))):
        return rest
    return _with_condition(rest, _OTHER_FORMATS[name]) if name in _OTHER_FORMATS else schema


def _rewrite_lookahead(schema: Schema, root: Schema) -> Schema:
    """Replaces a known lookahead at the start of a pattern, because llguidance has none."""
    pattern = schema.get("pattern", "")
    for start, condition in _LOOKAHEADS.items():
        if pattern.startswith(start):
            return _with_condition(
                schema | {"pattern": "^" + pattern.removeprefix(start)}, condition
            )
    return schema


def _rewrite_huge_bounds(schema: Schema, root: Schema) -> Schema:
    """Narrows a float's bounds that have more digits than llguidance can write a pattern for."""
    if schema.get("type") == "integer":
        return schema
    beyond = 10 * _LARGEST_BOUND
    lower = {name for name in ("minimum", "exclusiveMinimum") if schema.get(name, 0) < -beyond}
    upper = {name for name in ("maximum", "exclusiveMaximum") if schema.get(name, 0) > beyond}
    return schema | dict.fromkeys(lower, -_LARGEST_BOUND) | dict.fromkeys(upper, _LARGEST_BOUND)


def _resolve(schema: Any, root: Schema) -> Schema:
    """Returns a schema without its annotations, after following one reference."""
    keywords = _without({} if schema is True else schema, *_ANNOTATIONS)
    if keywords.keys() == {"$ref"}:
        return _without(reduce(getitem, keywords["$ref"].split("/")[1:], root), *_ANNOTATIONS)
    return keywords


def _members(schema: Schema) -> list[Any] | None:
    """Returns the values that a schema allows, if it only lists them."""
    if schema.keys() == {"enum"}:
        return list(dict.fromkeys(schema["enum"]))
    if schema.keys() == {"const"}:
        return [schema["const"]]
    return None


def _without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _with_condition(schema: Schema, condition: Schema) -> Schema:
    return schema | {"allOf": [*schema.get("allOf", []), condition]}
