"""Any message is either stored or refused, and what is stored breaks no rule and no page."""

import contextlib
import uuid

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from stallwatch._core import wire
from stallwatch_server.access.projects import ANYONE
from stallwatch_server.api.ui import fleet, run_detail, run_list
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.gpus.evidence import survey_of
from stallwatch_server.gpus.survey import Surveyor
from stallwatch_server.ingest.messages import decode
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.records.runs import attempts_of
from support.agents import hello, step_table

# Words that mean something to the rules, among any others.
VOCABULARY = """steps replicas gpu gpu_process allocator host process logged 0 1 0/1 backward wait
data user training frozen stopped gone SIGKILL step_ms wait_ms time memory_used_mib all_reduce"""
WORDS = st.sampled_from(VOCABULARY.split())


def values_of(kind, depth=0):
    """A strategy for any value that a type of the wire allows, bounds included."""
    match kind:
        case inspect.StructType():
            fields = {
                field.name: values_of(field.type, depth + 1)
                for field in kind.fields
                if field.required or depth < 6
            }
            required = {f.name: fields.pop(f.name) for f in kind.fields if f.required}
            return st.fixed_dictionaries(required, optional=fields).map(lambda f: kind.cls(**f))
        case inspect.UnionType():
            return st.one_of([values_of(member, depth) for member in kind.types])
        case inspect.ListType(item_type=inspect.StructType(cls=wire.Table)):
            return st.lists(tables(), max_size=3)
        case inspect.ListType():
            return st.lists(values_of(kind.item_type, depth), max_size=3)
        case inspect.DictType():
            pair = (values_of(part, depth) for part in (kind.key_type, kind.value_type))
            return st.dictionaries(*pair, max_size=3)
        case inspect.IntType():
            low, high = -(2**63) if kind.ge is None else kind.ge, kind.le or (kind.lt or 2**63) - 1
            return st.integers(max(low, 0), 2) | st.integers(low, high)
        case inspect.FloatType():
            return st.floats(kind.ge, kind.le)
        case inspect.StrType():
            return WORDS | st.text(max_size=20).map(wire.clip if kind.pattern else str)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
    if isinstance(kind, inspect.TupleType):
        return st.tuples(*(values_of(item, depth) for item in kind.item_types))
    raise NotImplementedError(kind)


@st.composite
def tables(draw):
    count = draw(st.integers(1, 3))

    def column(values):
        return st.lists(values, min_size=count, max_size=count)

    return wire.Table(
        draw(WORDS),
        draw(WORDS),
        draw(column(st.floats(0, 1e10))),
        draw(st.dictionaries(WORDS, column(st.none() | st.floats()), min_size=1, max_size=4)),
        draw(st.none() | column(st.integers(0, 9) | st.integers(0, 2**52))),
    )


FIELDS = {field.name: field.type for field in inspect.type_info(wire.Batch).fields}
CONTENTS = st.fixed_dictionaries(
    {name: values_of(FIELDS[name], 1) for name in ("tables", *wire.REPORTS) if name != "identity"}
)


@given(CONTENTS)
def test_a_batch_survives_the_wire(contents):
    payload = wire.encode(wire.Batch(1.0, 1, **contents))
    assert wire.encode(decode(payload)) == payload


@given(st.data())
def test_a_changed_or_cut_message_is_read_or_refused(data):
    batch = wire.Batch(1.0, 1, [step_table(0, [1, 2])], status=wire.Status(2, label="save"))
    message = data.draw(st.sampled_from([hello("run", process_id="a"), batch]))
    payload = bytearray(wire.encode(message))
    start = data.draw(st.integers(0, len(payload) - 1))
    payload[start : start + data.draw(st.integers(0, 300))] = data.draw(st.binary(max_size=6))
    with contextlib.suppress(RefusedError):
        assert isinstance(decode(bytes(payload)), wire.Hello | wire.Batch)


def test_fields_from_a_later_version_are_ignored():
    later = {**msgspec.to_builtins(hello("run", process_id="a")), "mood": ["calm"]}
    assert decode(wire.encode(later)) == hello("run", process_id="a")


@settings(max_examples=60)
@given(st.lists(CONTENTS, min_size=1, max_size=3))
def test_any_reports_can_be_judged_and_shown(shared_store, ranks):
    store, run_id = shared_store, uuid.uuid4().hex
    for rank, contents in enumerate(ranks):
        process = store.join(run_id, rank, len(ranks), at=1000)
        with contextlib.suppress(RefusedError):
            store.send(process, *contents.pop("tables"), at=1000, **contents)
    store.fold()
    judge = Judge(store.database, store.writer, Thresholds(), 0)
    judge._log_failure = fail
    judge.judge_all(1001)
    assert run_detail._detail(store.database, ANYONE, run_id, None, None).run.id == run_id
    assert run_list._row(store.database, run_id).id == run_id
    for attempt in store.read(attempts_of, key := store.run(run_id).key):
        store.read(survey_of, key, attempt)
    Surveyor(store.database, store.writer).salvage(key)
    fleet._fleet(store.database, None)
    judge.judge_all(10**5)


def fail(what, run):
    raise  # the error that the judge is handling
