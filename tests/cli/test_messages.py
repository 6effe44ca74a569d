"""The library's messages reach the user with options, columns, lines and dates."""

from pathlib import Path

import pytest
from support.command import jaxhmm, known_model, succeeds

import jaxhmm as jh
from jaxhmm.cli.messages import in_command_terms
from jaxhmm.inputs.messages import InputError, Message, Option, Place


def test_arguments_become_options_and_other_text_is_left_alone():
    parts = "Too few rows in ", Option("y"), " for ", Option("n_regimes", 5), "; pass "
    parts += Option("switching", ("level", "ar")), " or ", Option("pool", False), ", not `order`."
    expected = (
        "Too few rows in the data for --regimes 5; pass --switching level,ar or --each, "
        "not `order`."
    )
    assert in_command_terms(InputError(*parts)) == expected
    assert in_command_terms(UserWarning(Message(*parts))) == expected


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (Place("y", 1, 0), "Line 3 (2024-01-01) of two.csv"),
        (Place("y", 0, 1, 0), "Line 4 (2024-01-02), column 'order' of two.csv"),
        (Place("exog", 1, 1, "x"), "Line 5 (2024-01-02), column 'x' of two.csv"),
        (Place(series=1), "Sequence 'B' of two.csv"),
    ],
)
def test_a_place_is_named_by_line_date_and_column(frame, monkeypatch, place, words):
    rows = "A,2024-01-01,1,4\nB,2024-01-01,2,2\nA,2024-01-02,5,3\nB,2024-01-02,3,9\n"
    Path("two.csv").write_text("ticker,date,order,x\n" + rows)

    def refuse(**_):
        raise InputError(place, " is odd.")

    def notice(**_):
        return jh.Fit(known_model(), 0.0, True, notices=(Message(place, " is odd."),))

    monkeypatch.setitem(vars(jh), "fit_hmm", refuse)
    assert jaxhmm("fit two.csv -o m --exog x").refusal == f"Error: {words} is odd."
    monkeypatch.setitem(vars(jh), "fit_hmm", notice)
    assert f"Note: {words} is odd." in succeeds("fit two.csv -o m --exog x").out
