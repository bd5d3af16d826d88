"""Markdown, CSV and records, each read back by a parser of its own."""

import csv
import html
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from reports.document import Column, Document, Name, Table
from reports.render.markdown import prose, to_markdown
from reports.text import printable
from tests.support import records

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
TRICKY = st.text("ab1 .)_*`|\\[]()<>&#;!-+=~$:/\n", min_size=1, max_size=12)


@given(TRICKY)
def test_a_name_in_a_table_stays_one_cell_of_text(name):
    page = MARKDOWN.render(to_markdown(Document([Table([Column("a", [Name(name)]), Column("b", ["next"])])])))
    first, second = re.findall(r"<td[^>]*>(.*?)</td>", page)
    assert html.unescape(re.fullmatch("<code>([^<]*)</code>", first)[1]) == printable(name)
    assert second == "next"


@given(TRICKY.filter(str.strip))
def test_a_sentence_stays_text(text):
    page = MARKDOWN.render(f"- {prose(text)}")
    assert html.unescape(re.fullmatch(r"<ul>\n<li>([^<]*)</li>\n</ul>\n", page)[1]) == printable(text).strip()


def test_a_markdown_report_holds_only_its_own_elements():
    page = MARKDOWN.render(records.awkward().to_markdown())
    own = {"h2", "h3", "h4", "p", "ul", "li", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) == own
    assert all(printable(name) in html.unescape(page) for name in records.AWKWARD_NAMES)


def test_markdown_fits_a_pull_request_however_large_the_model():
    text = records.transformer(100).to_markdown()
    assert text.startswith("## Accuracy lost\n")
    assert "Top 10 of 500 units" in text
    assert len(text) < 5000


def test_csv_holds_exact_figures_and_reasons():
    report = records.report(
        records.unit("a", impact=1 / 3, emulated=records.comparison(0.1, pcc=-0.25), cumulative=None),
        findings=(records.finding("a"),),
    )
    (row,) = csv.DictReader(io.StringIO(report.to_csv()))
    assert (float(row["impact"]), row["pcc_emu"], row["cause"]) == (1 / 3, "-0.25", "outliers")
    assert (row["rel_l2_cumulative"], row["missing"]) == ("", "rel_l2_cumulative:not_measured")


@pytest.mark.parametrize("name", ["=1+2", "+1", "-1", "@SUM(A1)", " =1"])
def test_a_spreadsheet_gets_no_formula_and_pandas_the_true_name(name):
    report = records.report(records.unit(name))
    assert next(csv.DictReader(io.StringIO(report.to_csv())))["name"] == f"'{name}"
    assert report.to_records()[0]["name"] == name


def test_records_are_flat_and_in_execution_order():
    report = records.transformer(1)
    rows = report.to_records()
    assert [row["name"] for row in rows] == [unit.name for unit in report.units]
    assert all(isinstance(value, str | int | float | None) for row in rows for value in row.values())
