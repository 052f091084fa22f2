"""Writes a value as JSON, with the escapes and blanks chosen at random."""

import json

BLANKS = ["", "", "", " ", "  ", "\t", "\n", "\r\n    ", " \n\n\t"]


def spell(value, rng):
    """Returns a JSON document for a value."""
    margins = [rng.choice(["", " "]), rng.choice(["", " ", "\n", "\r\n"])]
    return _value(value, rng, escape_rate=rng.choice([0, 0.5, 1])).join(margins)


def _value(value, rng, escape_rate):
    def padded(item):
        return rng.choice(BLANKS) + _value(item, rng, escape_rate) + rng.choice(BLANKS)

    if isinstance(value, dict):
        return "{" + ",".join(f"{padded(key)}:{padded(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(padded, value)) + "]"
    if isinstance(value, str):
        return '"' + "".join(_character(character, rng, escape_rate) for character in value) + '"'
    return json.dumps(value)


def _character(character, rng, escape_rate):
    encoders_escape_it = not " " <= character <= "~" or character in "\"\\/<>&'=+`"
    if encoders_escape_it and rng.random() < escape_rate:
        units = character.encode("utf-16-be").hex(" ", 2).split()
        return "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)
    if character == "/":
        return rng.choice(["/", "\\/"])
    return json.dumps(character, ensure_ascii=rng.random() < 0.5)[1:-1]
