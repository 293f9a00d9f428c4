"""Random JSON Schemas for tools, each with a function that draws candidate values."""

from jsonschema import Draft202012Validator

NAMES = ["a", "ab", "path", "content", "type", "title", "two words", "größe", 'quo"te']
# Most of these look like another type, or like a format's own syntax.
STRINGS = ["", "port", "12", "-0.5", "007", "None", "null", "True", "false", '"quoted"', '{"a": 1}', "[1, 2]"]
STRINGS += ["[WIP] fix", "{a,b}", " padded ", "two\nlines\n", "back\\slash\t", "港 🦭", "<b>", "NaN"]
SCALARS = [
    ({"type": "string"}, STRINGS),
    ({"type": "string", "minLength": 2, "maxLength": 5}, ["12", "None", "port", "港 🦭"]),
    ({"type": "string", "pattern": r"^\d+$|^port"}, ["007", "12", "portal"]),
    ({"type": "integer"}, [0, -3, 12, 10**20]),
    ({"type": "integer", "minimum": 5, "exclusiveMaximum": 50, "multipleOf": 5}, [5, 45]),
    ({"type": "number"}, [12, -0.5, 2.0, 1e-07, 1e22]),
    ({"type": "number", "minimum": -1, "maximum": 2.5}, [-1, 0.25, 2.5]),
    ({"type": "boolean"}, [True, False]),
    ({"type": "null"}, [None]),
    ({"enum": ["port", "portal", "12", 7, 1.5, True, None]}, ["port", "portal", "12", 7, 1.5, True, None]),
    ({"const": {"x": [1, None], "y": "z"}}, [{"y": "z", "x": [1, None]}, {"x": [1, None], "y": "z"}]),
    ({}, ["port", "[WIP] fix", 12, False, None, [True, "x"], {"k": {"n": None}}]),
]


class SchemaGenerator:
    """Each `generate_*` method returns a schema and a function that draws a value, valid or nearly so."""

    def __init__(self, rng):
        self.rng = rng
        self.definitions = {}

    def generate_tool(self, num_values):
        """A tool's schema, and up to `num_values` valid sets of arguments."""
        schema, draw = self.generate_composed_object(depth=2)
        schema = schema | {"$defs": self.definitions}
        validator = Draft202012Validator(schema)
        values = [value for _ in range(num_values * 3) if validator.is_valid(value := draw())]
        return schema, values[:num_values]

    def generate_value(self, depth):
        generators = [self.generate_scalar] * 4
        if depth > 0:
            generators += [self.generate_composed_object, self.generate_array, self.generate_union]
            generators += [self.generate_nullable, self.generate_intersection, self.generate_tree]
        schema, draw = self.rng.choice(generators)(depth - 1)
        return self.reference(schema) if self.rng.random() < 0.2 else schema, draw

    def reference(self, schema):
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def generate_scalar(self, depth):
        schema, values = self.rng.choice(SCALARS)
        return schema, lambda: self.rng.choice(values)

    def generate_nullable(self, depth):
        schema, draw = self.generate_value(depth)
        if isinstance(schema.get("type"), str) and schema["type"] != "null" and self.rng.random() < 0.5:
            schema = schema | {"type": [schema["type"], "null"]}
        else:
            schema = {"anyOf": [schema, {"type": "null"}]}
        return schema, lambda: None if self.rng.random() < 0.4 else draw()

    def generate_union(self, depth):
        schemas, draws = zip(*(self.generate_value(depth) for _ in range(2)), strict=True)
        return {"anyOf": [*schemas]}, lambda: self.rng.choice(draws)()

    def generate_intersection(self, depth):
        schema, draw = self.generate_value(depth)
        other = self.rng.choice(
            [{"description": "x"}, {"maxItems": 2, "maximum": 10**6}, {"minProperties": 1}]
        )
        return {"allOf": [schema, other]}, draw

    def generate_array(self, depth):
        (first, draw_first), (items, draw_item) = self.generate_value(depth), self.generate_value(depth)
        schema = {"type": "array", "items": items}
        schema |= self.rng.choice([{}, {"minItems": 1}, {"minItems": 2, "maxItems": 3}])
        has_prefix = self.rng.random() < 0.3

        def draw():
            size = self.rng.randint(schema.get("minItems", 0), 3)
            return [draw_first() if has_prefix and index == 0 else draw_item() for index in range(size)]

        return schema | ({"prefixItems": [first]} if has_prefix else {}), draw

    def generate_tree(self, depth):
        leaf, draw_leaf = self.generate_scalar(0)
        node = {"type": "object", "required": ["value"]}
        reference = self.reference(node)
        node["properties"] = {"value": leaf, "children": {"type": "array", "items": reference}}

        def draw(height=2):
            children = [draw(height - 1) for _ in range(self.rng.randint(0, height))]
            return self.shuffle({"value": draw_leaf(), "children": children})

        return reference, draw

    def generate_object(self, depth, names=None, is_open=False):
        rng = self.rng
        names = names or rng.sample(NAMES, rng.randint(1, 5))
        properties = {name: self.generate_value(depth) for name in names}
        required = [name for name in names if rng.random() < 0.4]
        schema = {"type": "object", "properties": {name: pair[0] for name, pair in properties.items()}}
        schema["required"] = required
        draws = {name: pair[1] for name, pair in properties.items()}
        variant = rng.randrange(8) if not is_open else None
        if variant == 0:
            schema["additionalProperties"] = False
        elif variant in (1, 2):
            schema["additionalProperties"], draws["extra"] = self.generate_value(depth)
        elif variant == 3:
            pattern_schema, draws["x_1"] = self.generate_scalar(0)
            schema["patternProperties"] = {"^x_": pattern_schema}
        if variant in (0, 2, 4):
            schema |= rng.choice([{}, {"minProperties": 1}, {"maxProperties": len(required) + 1}])

        def draw():
            return self.shuffle(
                {n: each() for n, each in draws.items() if n in required or rng.random() < 0.6}
            )

        return schema, draw

    def generate_composed_object(self, depth):
        rng, variant = self.rng, self.rng.randrange(7)
        if variant == 0:  # inheritance
            names = rng.sample(NAMES, 4)
            base, draw_base = self.generate_object(depth, names[:2], is_open=True)
            derived, draw_derived = self.generate_object(depth, names[2:], is_open=True)
            return {"allOf": [self.reference(base), derived]}, lambda: self.shuffle(
                draw_base() | draw_derived()
            )
        if variant == 1:  # at least one of two properties
            names = rng.sample(NAMES, 3)
            schema, draw = self.generate_object(depth, names)
            return schema | {"anyOf": [{"required": [name]} for name in names[:2]]}, draw
        if variant in (2, 3):  # a union whose options give the same names different types
            options = [
                self.generate_object(depth, rng.sample(NAMES[:4], 2)) for _ in range(rng.randint(2, 3))
            ]
            if variant == 2:
                return {"anyOf": [schema for schema, _ in options]}, lambda: rng.choice(options)[1]()
            for index, (schema, _) in enumerate(options):
                schema["properties"]["kind"] = {"const": f"kind{index}"}
                schema["required"] = [*schema["required"], "kind"]

            def draw():
                index = rng.randrange(len(options))
                return self.shuffle(options[index][1]() | {"kind": f"kind{index}"})

            return {"oneOf": [self.reference(schema) for schema, _ in options]}, draw
        return self.generate_object(depth)

    def shuffle(self, value):
        return dict(self.rng.sample([*value.items()], len(value)))
