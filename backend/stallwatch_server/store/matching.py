"""Matching text as people expect it to match, on any database.

SQLite folds the case of ASCII only, and PostgreSQL as its locale says. So SQL decides only for
plain text, and hands the rest to ``fold``. ``frontend/lib/search.js`` folds in the same way.
"""

from __future__ import annotations

import re
import unicodedata

import sqlalchemy as sa

# Soft hyphens, zero-width characters and marks of direction, which come along in a paste.
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


def fold(text: str) -> str:
    """One spelling for all that differ only in case, in composition or invisibly."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKD", _INVISIBLE.sub("", text)).casefold()
    # Turkish pairs its dotted and dotless i with other capitals than English does.
    return unicodedata.normalize("NFC", folded.replace("\u0131", "i").replace("i\u0307", "i"))


def like(
    connection: sa.Connection, text: sa.ColumnElement[str], folded: str, form: str = "%{}%"
) -> sa.ColumnElement[bool]:
    """Ignores the case of ASCII, and of nothing else. ``form`` places the wildcards."""
    pattern = form.format(re.sub(r"[%_/]", r"/\g<0>", folded))
    if connection.dialect.name == "sqlite":
        return text.like(pattern, escape="/")
    return text.collate("C").ilike(pattern, escape="/")


def may_hold(
    connection: sa.Connection, text: sa.ColumnElement[str], folded: str
) -> sa.ColumnElement[bool]:
    """True wherever ``folded in fold(text)``, and for all text beyond ASCII."""
    if connection.dialect.name == "sqlite":
        is_wide = sa.func.length(sa.cast(text, sa.LargeBinary)) > sa.func.length(text)
    else:
        is_wide = text.collate("C").regexp_match(r"[^\x01-\x7f]")
    return like(connection, text, folded) | is_wide if folded.isascii() else is_wide
