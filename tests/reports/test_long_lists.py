"""A list that is cut short says how to see the rest, and the rest is there."""

import re
from dataclasses import replace

import pytest

from reports.kinds import document_of
from reports.render.console import plain_text
from reports.text import abridged
from reports.view import View
from tests.support import records

NAMES = ("a", "b", "c", "d")


def words(report, **view):
    return " ".join(plain_text(document_of(report, View(**view))).split())


@pytest.mark.parametrize(
    ("shown", "noun", "text"),
    [(4, "", "a, b, c, d"), (2, "", "a, b and 2 more ⟨c, d⟩"), (3, "unit", "a, b, c and 1 more unit ⟨d⟩")],
)
def test_a_sentence_holds_its_whole_list(shown, noun, text):
    assert abridged(NAMES, shown, noun) == text


@pytest.mark.parametrize("field", ["notes", "warnings", "not_checked"])
def test_each_form_folds_a_sentences_list_its_own_way(field):
    report = replace(records.transformer(1), **{field: (f"See {abridged(NAMES, 1, 'unit')} now.",)})
    assert "See a and 3 more units (--all lists them) now." in words(report)
    assert "See a, b, c, d now." in words(report, top=None)
    assert "See a and 3 more units now." in report.to_markdown()
    assert '>and 3 more units</button><span hidden="">and b, c, d</span> now.' in report.to_html()


def test_the_terminal_names_the_flag_wherever_it_cuts_a_list_and_that_flag_cuts_none():
    report = records.with_long_lists()
    brief, whole = words(report), words(report, top=None)
    ends = re.findall(r"(?i)and [\d,]+ more.{0,30}", brief)
    assert len(ends) == 7 and all("--all lists them" in end for end in ends)
    assert not re.findall(r"(?i)and [\d,]+ more|⟨", whole)
    assert all(name in whole and name not in brief for name in records.LAST_OF_EACH_LIST)
