"""JSON schemas of many kinds."""


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WEATHER = closed(city=WORD, unit={"enum": ["C", "F"]})

VARIED = [
    WEATHER,
    closed(name={"type": "string"}, age={"type": "integer"}),
    closed(ok={"type": "boolean"}, none={"type": "null"}, either={"type": ["string", "null"], "maxLength": 5}),
    closed(price={"type": "number", "minimum": 0.5, "exclusiveMaximum": 20, "multipleOf": 0.25}),
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    closed(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    closed(tags={"type": "array", "items": WORD, "minItems": 1, "maxItems": 3}),
    closed(point={"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2}),
    closed(pet={"anyOf": [closed(kind={"const": "cat"}, lives=DIGIT), closed(kind={"const": "dog"}, trick=WORD)]}),
    closed(pet={"oneOf": [closed(kind={"const": "cat"}), closed(kind={"const": "dog"})]}),
    closed(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": closed(town=WORD, floor=DIGIT)}},
    {"properties": {"town": {"type": "object", "properties": {"name": WORD}}}, "required": ["town"], "type": "object"},
    closed(**{"naïve 🦩": {"enum": ['say "hi"', "back\\slash", "line\nbreak", "<|im_end|>"]}}),
    closed(a=DIGIT, b=WORD) | {"required": ["b"]},
    {"allOf": [{"type": "integer", "minimum": -20}, {"maximum": -3}]},
    {"type": "array", "items": closed(id=DIGIT), "maxItems": 2},
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"enum": [1, "two", None, [3], {"four": 4}]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
    {
        "type": "object",
        "patternProperties": {"^x[0-9]$": {"type": "boolean"}},
        "additionalProperties": False,
        "maxProperties": 2,
    },
]
