"""The reference pages list all that the code has, and nothing else."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import re
from typing import get_args

import pydantic
import pytest

import stallwatch
from stallwatch import _settings as job
from stallwatch._cli.main import COMMANDS
from stallwatch._core.columns import Column
from stallwatch._core.errors.catalog import BY_CAUSE
from stallwatch._core.findings import Cause, Kind
from stallwatch_server.app import create_app
from stallwatch_server.commands.demo import SCENARIOS
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.hour_parts import PARTS
from stallwatch_server.settings import Settings
from stallwatch_server.store.database import Database
from support.basics import ROOT
from support.manual import (
    PAGES,
    code_in,
    examples,
    headings,
    listed,
    section,
    table,
    without_code_blocks,
)

API = "reference/api.md"
COMMAND_PAGE = "reference/commands.md"
FINDINGS = "reference/findings.md"
MEASUREMENTS = "reference/measurements.md"
SETTINGS = "reference/settings.md"

JOB_DEFAULTS = {**dataclasses.asdict(job.Settings()), "home": None, "disabled": None}
SERVER_DEFAULTS = {name: field.default for name, field in Settings.model_fields.items()}
DEFAULTS_BY_HEADING = {
    "Settings for a job": JOB_DEFAULTS,
    "Settings for a server": {
        name: value
        for name, value in SERVER_DEFAULTS.items()
        if name not in Thresholds.model_fields
    },
    "Thresholds": {name: SERVER_DEFAULTS[name] for name in Thresholds.model_fields},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def variable(name):
    return f"STALLWATCH_{name.upper()}"


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--\w[\w-]*", text))


def flags_of(command):
    """{"token create": {"--role", ...}, ...}, without those that --help hides."""
    parser = argparse.ArgumentParser()
    importlib.import_module(COMMANDS[command][0]).add_arguments(parser)
    parsers = {command: parser}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            parsers = {f"{command} {name}": inner for name, inner in action.choices.items()}
    return {
        words: {
            flag
            for action in parser._actions
            if action.help != argparse.SUPPRESS and action.dest != "help"
            for flag in action.option_strings
        }
        for words, parser in parsers.items()
    }


@pytest.fixture(scope="module")
def openapi(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('manual')}/test.db"
    with contextlib.closing(Database(url)) as database:
        app = create_app(Settings(), database, "http://unused")
        app.state.services.writer.close()
        return app.openapi()


def test_kinds_and_causes():
    assert listed(FINDINGS, "Findings") == set(get_args(Kind))
    with_causes = set(get_args(Kind)) - {"restart_loop"}  # it takes its failure's
    causes = {cause for kind in with_causes for cause in listed(FINDINGS, kind)}
    assert causes == set(get_args(Cause))


def test_causes_of_crashes():
    errors = {cause for cause, known in BY_CAUSE.items() if known.role != "warning"}
    assert listed(FINDINGS, "crash") == errors


def test_parts_of_the_hours():
    assert listed("reference/hours.md", "The parts") == set(PARTS)


def test_columns():
    of_steps = listed(MEASUREMENTS, "What is measured in each step")
    assert of_steps | listed(MEASUREMENTS, "What is read every second") == set(get_args(Column))


@pytest.mark.parametrize("heading", DEFAULTS_BY_HEADING)
def test_settings_and_their_defaults(heading):
    """A default is given as code, or in words where the code has none."""
    defaults = {variable(name): value for name, value in DEFAULTS_BY_HEADING[heading].items()}
    assert listed(SETTINGS, heading) == set(defaults)
    for row in table(SETTINGS, heading):
        default, given = defaults[row["Variable"].strip("`")], row["Default"]
        if default in (None, []):
            assert not given.startswith("`"), row
        else:
            as_read = pydantic.TypeAdapter(type(default)).validate_python(given.strip("`"))
            assert as_read == default, row


@pytest.mark.parametrize(
    ("heading", "command"), [("Settings for a job", "run"), ("Settings for a server", "serve")]
)
def test_flags_of_settings(heading, command):
    flags = {variable(flag[2:].replace("-", "_")): [flag] for flag in flags_of(command)[command]}
    for row in table(SETTINGS, heading):
        assert code_in(row["Flag"]) == flags.get(row["Variable"].strip("`"), []), row


def test_commands():
    assert set(headings(COMMAND_PAGE)[1:]) == {f"stallwatch {command}" for command in COMMANDS}
    assert listed(COMMAND_PAGE, "stallwatch demo") == set(SCENARIOS)


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    heading, flags = f"stallwatch {command}", flags_of(command)
    [synopsis] = examples(COMMAND_PAGE, heading, "text")
    usages = re.findall(r"^stallwatch ([a-z][a-z-]*(?: [a-z]+)?)(.*(?:\n .*)*)", synopsis, re.M)
    assert {words: flags_in(rest) for words, rest in usages} == flags
    assert flags_in(section(COMMAND_PAGE, heading)) == set().union(*flags.values())


def test_python_functions():
    def signature(name):
        parameters = inspect.signature(getattr(stallwatch, name)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return f"stallwatch.{name}{inspect.Signature(bare)}"

    assert listed(API, "Python functions") == set(map(signature, stallwatch.__all__))


def test_routes(openapi):
    assert listed(API, "HTTP routes") == {
        f"{method.upper()} {path}"
        for path, operations in openapi["paths"].items()
        for method in operations
        if not path.startswith("/api/ui/")
    }


@pytest.mark.parametrize("name", ["Run", "Rank", "Finding", "Health"])
def test_fields_of_replies(openapi, name):
    schemas = openapi["components"]["schemas"]
    fields = schemas[name]["properties"]
    assert listed(API, name) == set(fields)
    for row in table(API, name):
        field = fields[code_in(row["Field"])[0]]
        field = schemas[field["$ref"].rpartition("/")[2]] if "$ref" in field else field
        if "enum" in field and "](" not in row["Meaning"]:  # or else the linked page lists them
            assert set(code_in(row["Meaning"])) == set(field["enum"]), row


@each_page
def test_a_page_names_only_real_variables_and_flags(page):
    text = page.read_text()
    variables = set(map(variable, JOB_DEFAULTS | SERVER_DEFAULTS))
    assert set(re.findall(r"\bSTALLWATCH_[A-Z_]+", text)) <= variables
    for command, rest in re.findall(rf"\bstallwatch ({'|'.join(COMMANDS)}) ([^`#\n]*)", text):
        own_flags = flags_in(f" {rest}".partition(" -- ")[0])
        assert own_flags <= set().union(*flags_of(command).values()), f"{command} {rest}"


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in links_of(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) - {ROOT / path for path, _ in links_of(readme)} == set()


def links_of(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_code_blocks(page.read_text()))


def anchors_of(page):
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings(page)]
