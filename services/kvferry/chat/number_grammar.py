"""The terminal for a JSON number within a schema's bounds."""

import json
from decimal import Decimal

from kvferry.chat.schema import Schema

_MANTISSA = r"/[1-9](\.[0-9]+)?/"
_MIN_EXPONENT, _MAX_EXPONENT = -307, 307  # within which a double neither underflows nor overflows
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_MIRRORED_BOUNDS = dict(zip(_LOWER_BOUNDS + _UPPER_BOUNDS, _UPPER_BOUNDS + _LOWER_BOUNDS, strict=True))


def write_number_terminal(schema: Schema) -> str:
    """Return a terminal for `schema`, which has only `type` and numeric keywords.

    llguidance allows no exponent in a bounded number, which would truncate `1e-07` to `1`, so this adds it.
    """
    options = [_write_decimal(schema)]
    bounds = {
        keyword: Decimal(str(value)) for keyword, value in schema.items() if keyword in _MIRRORED_BOUNDS
    }
    if bounds and schema["type"] == "number" and "multipleOf" not in schema:
        mirrored = {_MIRRORED_BOUNDS[keyword]: -value for keyword, value in bounds.items()}
        options += _write_scientific(bounds) + [f'"-" {option}' for option in _write_scientific(mirrored)]
    return " | ".join(options)


def _write_decimal(schema: Schema) -> str:
    return f"(%regex {json.dumps(schema)})"


def _write_scientific(bounds: dict[str, Decimal]) -> list[str]:
    """Match the positive numbers within `bounds` that have one digit before the decimal point."""
    lower = [value for keyword, value in bounds.items() if keyword in _LOWER_BOUNDS and value > 0]
    upper = [value for keyword, value in bounds.items() if keyword in _UPPER_BOUNDS]
    if upper and min(upper) <= 0:
        return []
    min_exponent = max(lower).adjusted() if lower else _MIN_EXPONENT
    max_exponent = min(upper).adjusted() if upper else _MAX_EXPONENT
    options = []
    if max_exponent - min_exponent > 1:
        options.append(f"{_MANTISSA} {_write_exponents(min_exponent + 1, max_exponent - 1)}")
    for exponent in dict.fromkeys([min_exponent, max_exponent]):  # here the bounds limit the mantissa
        scaled = {
            keyword: float(value.scaleb(-exponent))
            for keyword, value in bounds.items()
            if value > 0 and value.adjusted() == exponent
        }
        if min_exponent <= max_exponent and scaled.get("exclusiveMaximum") != 1:
            mantissa = f"{_MANTISSA} & {_write_decimal({'type': 'number'} | scaled)}" if scaled else _MANTISSA
            options.append(f"({mantissa}) {_write_exponents(exponent, exponent)}")
    return options


def _write_exponents(low: int, high: int) -> str:
    def write_digits(minimum: int, maximum: int) -> str:
        return (
            f'"0"? (/[0-9]+/ & {_write_decimal({"type": "integer", "minimum": minimum, "maximum": maximum})})'
        )

    options = [f'"-" {write_digits(max(-high, 1), -low)}'] if low < 0 else []
    if high >= 0:
        options.append(f'"+"? {write_digits(max(low, 0), high)}')
    return f"/[eE]/ ({' | '.join(options)})"
