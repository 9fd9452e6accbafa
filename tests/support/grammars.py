"""Grammars that are small to write and costly to run."""

ENDLESS_REGEX = "((a{1000}){1000}){1000}"


def chain_of_references(length):
    def link(number):
        inner = {"$ref": f"#/$defs/{number + 1}"}
        return {"type": "object", "properties": {"a": inner}, "required": ["a"]}

    definitions = {str(number): link(number) for number in range(length)}
    return {"$defs": definitions | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}
