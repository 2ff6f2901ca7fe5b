"""Tests that a CSV file gives the same transitions however a spreadsheet saved it, or a message that says why not."""

import re
from pathlib import Path

import pytest
from logged import COLUMNS, expected, in_order, opened, plant, transitions, write_csv

from headrace import InputError
from headrace.data import limits


def german(text):
    return text.replace(",", ";").replace(".", ",").replace("True", "WAHR").replace("False", "FALSCH")


def with_thousands(text):
    return re.sub(r"(\d)(\d{3},)", r"\1.\2", german(text))


def quoted(text):
    return re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', text)


SPELLINGS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": german,
    "decimal commas in quotes": quoted,
    "thousands": with_thousands,
    "thousands with spaces": lambda text: with_thousands(text).replace(".", "\N{NO-BREAK SPACE}"),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows": lambda text: text.replace("\n", ",°C\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "capitals": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "signs": lambda text: text.replace(",-", ",\N{MINUS SIGN}").replace(",0.25", ",+2.5E-1"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,,,,,\n  \n"),
    "empty columns": lambda text: "".join(f",{line},,\n" for line in text.splitlines()),
    "title": lambda text: f'Line 4, profit by batch\n"made\non Monday",,\n\n{text}',
    "notes with line breaks": lambda text: text.replace("\n", ',"a ""note"",\nin two lines"\n'),
    "all at once": lambda text: f"sep=;\nExport;;\n;;\n{german(text)};;;\n".replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spreadsheets_file_gives_the_transitions_of_a_clean_one(spelling, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", 400)
    episodes = plant()
    saved = SPELLINGS[spelling](Path(write_csv("log.csv", in_order(episodes))).read_text())
    Path("log.csv").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert transitions(opened("log.csv", columns=COLUMNS)) == expected(episodes)


def test_cells_may_hold_lists_as_pandas_writes_them():
    Path("log.csv").write_text('eps_id,obs,actions,rewards\n0,"[1.5, 2]",[0.5],1\n0,[ 3.  -4.],,\n')
    assert transitions(opened("log.csv")) == [([1.5, 2], [0.5], 1, [3, -4], False)]


@pytest.mark.parametrize(("decimal", "reward"), [(".", 1.234), (",", 1234)])
def test_a_number_that_could_have_either_mark_needs_the_mark_stated(decimal, reward):
    Path("log.csv").write_text("episode;obs;action;reward\n0;1;0;1.234\n0;2;1;5\n")
    with pytest.raises(InputError, match=r"row 2, column reward: '1.234' is unclear .* set input_config.decimal"):
        opened("log.csv")
    assert opened("log.csv", decimal=decimal).summary.mean_return == pytest.approx(reward)


HEADER = "episode,obs,action,reward\n"


@pytest.mark.parametrize("piece_bytes", [2, 1 << 20])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "log.csv: is empty"),
        (HEADER, "log.csv: holds no rows of data"),
        (f"Title\n\n{HEADER}0,1,0,1\n\n \n,,,\n0,#DIV/0!,0,1\n", "row 8, column obs: '#DIV/0!' is not a number"),
        (f"{HEADER}0,1,0,1\n\n0,#N/A,0,1\n", "row 4, column obs: the value is missing"),
        (f"{HEADER}0,1,0,1\n\n0,1,5,0,1\n", "row 4: has 5 cells, and the header in row 1 has 4. .* decimal comma"),
        (f"{HEADER}0,1,0,1\n0,1", "row 3: has 2 cells"),
        (f'{HEADER}0,0.5,0,1\n0,0.5,0,1\n0,"0,5",0,1\n', "row 4, column obs: '0,5' is unclear"),
        (f"{HEADER}0,1,0,1\n1.48E+11,1,0,1\n", "row 3, column episode: a spreadsheet has rounded this id"),
        (f"{HEADER}0,1,0,1\n0,1,0,1\nTotal,2,0,2\n", "row 4, column episode: this is a row of totals"),
        ("episode,obs,obs,action,reward\n0,1,1,0,1\n", "has 2 columns named obs"),
        ("A title\nrun;x;u;r\n0;1;0;1\n", "has no column obs. .* Its columns are run, x, u, r."),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_message_with_the_cause(text, message, piece_bytes, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_BYTES", piece_bytes)
    Path("log.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        opened("log.csv")
