"""A check as JUnit XML, which CI systems show."""

from collections import Counter
from xml.etree import ElementTree

from reports.document import plain
from reports.layouts.check import commands, details
from reports.records.check import CheckReport, CheckResult
from reports.text import printable
from reports.view import View


def to_junit(report: CheckReport) -> str:
    """A known limit is `skipped`, as in pytest. Control characters, which XML cannot hold, are spelled out."""
    totals = _totals(report)
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", {"name": printable(report.suite or "tracer check"), **totals})
    for result in report.results:
        names = {"classname": printable(result.model), "name": printable(result.name)}
        case = ElementTree.SubElement(suite, "testcase", {**names, "time": f"{result.seconds:.3f}"})
        lines = [*details(result, View()), *commands(result), *(("Note", note) for note in result.notes)]
        text = "\n".join(printable(f"{plain(label)}: {plain(line)}") for label, line in lines)
        if outcome := _outcome(result, report):
            is_known = result.status in ("XFAIL", "XPASS")
            reasons = "; ".join(result.reasons or result.not_checked)
            message = f"{result.status}: {result.known_limit}" if is_known else reasons
            ElementTree.SubElement(case, outcome, type=result.status, message=printable(message)).text = text
        else:
            ElementTree.SubElement(case, "system-out").text = f"{result.status}\n{text}"
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _outcome(result: CheckResult, report: CheckReport) -> str | None:
    fails = {"FAIL": True, "XPASS": report.strict, "INCOMPLETE": not report.allow_incomplete}
    return "failure" if fails.get(result.status) else {"ERROR": "error", "XFAIL": "skipped"}.get(result.status)


def _totals(report: CheckReport) -> dict[str, str]:
    results = report.results
    found = Counter(_outcome(result, report) for result in results)
    counts = {
        "tests": len(results),
        "failures": found["failure"],
        "errors": found["error"],
        "skipped": found["skipped"],
    }
    return {name: str(value) for name, value in counts.items()} | {"time": f"{sum(r.seconds for r in results):.3f}"}
