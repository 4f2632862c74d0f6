"""Ids, routing, records, codecs, limits, errors and the rules over them. No I/O."""
