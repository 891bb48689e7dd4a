"""What a search finds, among runs and in their output, on both databases."""

import json

import pytest
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store.output.reading import OutputReader, Selection
from stallwatch_server.store.records import runs, search
from stallwatch_server.store.schema import run_aliases

SPELLINGS = [
    ("Étude", ["éTUDE", "E\u0301tude", "\u00a0étude\u200b ", "\ufeffétu\u00adde"]),
    ("re\u0301sume\u0301", ["RÉSUMÉ"]),
    ("Größe", ["GRÖSSE", "GRÖẞE"]),
    ("STRASSE", ["straße", "\u200bstrasse\u00a0"]),
    ("ΟΔΟΣ", ["οδος", "οδοσ"]),
    ("Модель", ["МОДЕЛЬ", "модель"]),
    ("İzmir", ["izmir", "IZMIR"]),
    ("LIMIT", ["limit"]),
    ("\uff27\uff30\uff34", ["gpt"]),
    ("5%_off", ["%", "_"]),
    ('a"b\\c', ['A"B\\C', '"', "\\"]),
]
NOWHERE = ["etude", "u00", "[", ",", "ω"]


def found(store, text, rows=range(100), projects=None):
    return store.read(search.search_runs, projects, search.Search(text), 0, rows)


def lines_with(store, text, rank=None):
    def read(connection):
        key = runs.attempts_of(connection, store.run().key)[0].key
        reader = OutputReader(connection, Selection(key, rank, text))
        lines = [line.content.text for line in reader.before(2**53, 100)[0]]
        assert (reader.count(100), reader.count(1)) == (len(lines), min(1, len(lines)))
        return lines

    return store.read(read)


@pytest.mark.parametrize("field", ["name", "owner", "project", "note", "tags", "escaped tags"])
def test_a_run_is_found_by_any_spelling(store, field):
    for number, (text, _) in enumerate(SPELLINGS):
        store.join(f"r{number}", name="x")
        value = [text] if field == "tags" else text
        if field == "escaped tags":
            escaped = sa.literal(json.dumps([text]), sa.Text)
            value = escaped if "sqlite" in store.url else sa.cast(escaped, sa.JSON)
        own = runs.runs.update().where(runs.runs.c.id == f"r{number}")
        store.write(sa.Connection.execute, own.values({field.split()[-1]: value}))
    for number, (text, spellings) in enumerate(SPELLINGS):
        for spelling in (text, *spellings):
            assert found(store, spelling) == ([f"r{number}"], 1), spelling
    for text in NOWHERE:
        assert found(store, text) == ([], 0), text
    assert found(store, " \u00a0\u200b")[1] == len(SPELLINGS)


def test_an_id_matches_only_when_it_is_meant(store):
    run_id = "abc3f09e77d1"
    store.join(run_id, name="first")
    store.join("Q7", name="second")
    store.write(
        sa.Connection.execute,
        run_aliases.insert().values(id="0dd5eed4b1e2", run_key=store.run(run_id).key),
    )
    link = f"https://example.org/prefix/runs/{run_id}"
    links = [link, f"<{link}/findings/12?attempt=0#top>", f"{link}."]
    for text in (run_id, "ABC3F0", "0dd5eed4b1e2", "0dd5ee", f"first {run_id}", *links):
        assert found(store, text) == ([run_id], 1), text
        assert found(store, text, projects=["another"]) == ([], 0)
    for text in ("3", "abc", "abc3f", "f09e77d1", "7", "______", f"second {run_id}", link[:-1]):
        assert found(store, text) == ([], 0), text
    assert found(store, "q7") == (["Q7"], 1)


def test_matches_are_counted_beyond_the_page(store):
    for number in range(7):
        store.join(f"r{number}", name="Été" if number % 2 else "Öl")
    assert found(store, "ÉTÉ", range(1, 2)) == (["r3"], 3)
    assert found(store, "ÉTÉ", range(9, 10)) == ([], 3)
    assert found(store, " ".join(chr(0x4E00 + n) for n in range(100))) == ([], 0)


@pytest.mark.parametrize("kind", ["output", "unsettled"])
def test_a_line_is_found_by_any_spelling(store, kind):
    first, second = (store.join("run", rank, 2) for rank in range(2))
    lines = [wire.OutputLine(n, f"{text} 1") for n, (text, _) in enumerate(SPELLINGS)]
    store.send(first, **{kind: lines})
    store.send(second, **{kind: lines[:1]})
    for text, spellings in SPELLINGS:
        for spelling in (text, *spellings):
            assert lines_with(store, spelling) == [f"{text} 1"], spelling
    for text in NOWHERE:
        assert lines_with(store, text) == [], text
    assert lines_with(store, " ÉTUDE\u00a01 ") == lines_with(store, "1", rank=1) == ["Étude 1"]
