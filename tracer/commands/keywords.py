"""The options that each command shares with others. The command line reads them, so this loads no framework."""

from tracer.backends import KINDS
from tracer.core.options import COMMON, JUDGING, REPORT, Option
from tracer.core.request import OPTIONS

_SAVING = (*JUDGING, "diff", "show")
FORMS = {
    "json": Option("FILE", "Save the whole report, for `tracer show`.", str, COMMON, commands=_SAVING),
    "html": Option("FILE", "Save a page that opens offline.", str, COMMON, commands=_SAVING),
    "markdown": Option("FILE", "Save a summary for a pull request.", str, REPORT, commands=_SAVING),
    "csv": Option("FILE", "Save the rows for a spreadsheet.", str, REPORT, commands=_SAVING),
    "junit": Option("FILE", "Save JUnit XML, for CI.", str, COMMON, commands=["check"]),
    "netron": Option("FILE", "Save the model with each node's metrics.", str, REPORT, commands=["trace", "show"]),
    "key": Option("NAME", "Merge into the --json file under this key.", str, REPORT, commands=["sweep"]),
}


def backend_options() -> dict[str, Option]:
    return {name: option for kind in KINDS for name, option in kind.options.items()}


def options_of(command: str) -> dict[str, Option]:
    return {name: one for name, one in (OPTIONS | backend_options() | FORMS).items() if command in one.commands}
