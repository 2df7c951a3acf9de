"""Turns a JSON Schema into a grammar in llguidance's Lark.

`expansion.py` is the way in. `schema.py` reads a document, `shapes.py` resolves its unions and
intersections, and `grammar.py` writes the rules, with terminals from `scalars.py`. The grammar is
equivalent to the schema or stricter wherever a grammar can be. Where it cannot, as for unique
strings in an array, it carries the schema along, and `checks.py` validates the finished answer.

A trial process imports this package for every new grammar, so it must not import numpy.
"""
