"""Prompt files as people and spreadsheets save them."""

import json

import pytest

from wgpui import prompt_files
from wgpui_models.errors import Refusal

PLAIN = [{"prompt": "a café, at night"}, {"prompt": '=猫 says "hi"'}]
WITH_SETTINGS = [PLAIN[0] | {"seed": 1234, "guidance": 4.5}, PLAIN[1]]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompt_files.read(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_form_gives_the_same_rows(read, encoding, newline):
    quoted = '"=猫 says ""hi"""'
    forms = [
        ("a.txt", ' a café, at night \n\n=猫 says "hi"', PLAIN),
        ("a.csv", f'"a café, at night"\n{quoted}\n', PLAIN),
        ("a.CSV", f"Prompts\na café, at night\n\n{quoted}\n", PLAIN),
        ("a.json", json.dumps([row["prompt"] for row in PLAIN]), PLAIN),
        ("a.txt", json.dumps({"prompts": WITH_SETTINGS}, indent=1), WITH_SETTINGS),
        ("a.jsonl", "\n".join(map(json.dumps, WITH_SETTINGS)), WITH_SETTINGS),
        ("a.csv", f'prompt, seed, guidance\n"a café, at night", 1234, 4.5\n{quoted}\n', WITH_SETTINGS),
        (
            "a.csv",
            f"sep=;\nTonight;;;\n;;;\nSeed;CFG; Prompt ;\n1.234;4,5;a café, at night;\n;;{quoted};\n;;;\n",
            WITH_SETTINGS,
        ),
        ("a.txt", 'prompt\tseed\tguidance\na café, at night\t1234.0\t4.5\n\'=猫 says "hi"\t\t\n', WITH_SETTINGS),
    ]
    for name, text, rows in forms:
        assert [row.values for row in read(name, text.replace("\n", newline).encode(encoding))] == rows, text


def test_options_files_and_unknown_columns(read, tmp_path):
    (row,) = read("a.csv", 'prompt,Start image,stages,step\n"two\nlines",me.jpg,2,30', images=True)
    assert row.values == {"prompt": "two\nlines", "image": str(tmp_path / "me.jpg"), "options": {"stages": "2"}}
    assert row.notes == ("The prompt file's 'step' is not a setting, and is not used.",)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n \n", "no prompts"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "Save it as text or CSV"),
        ("a.csv", "prompt,seed\nred,1\nblue, green,2", "line 3 has more cells"),
        ("a.csv", "text,seed\nred,1", "line 1 seems to have several columns"),
        ("a.csv", 'prompt,seed\n"red,1\nblue,2', "line 2 cannot be read as CSV"),
        ("a.csv", "prompt,seed\nred,1.23457E+11", "line 2: seed .* has rounded it"),
        ("a.csv", "prompt,steps\nred,20.000", "whole number"),
        ("a.csv", "prompt,seed,Seed\nred,1,2", "two columns for seed"),
        ("a.csv", "prompt,image\nred,me.jpg", "names a file"),
        ("a.json", '["red",]', "not valid JSON"),
        ("a.json", '["red", 5]', "entry 2 must be"),
        ("a.json", '[{"prompt": ["red"]}]', "entry 1: prompt cannot be"),
        ("a.json", '[{"prompt": "red", "loras": [1]}]', "loras cannot be"),
        pytest.param("a.json", "[" * 11 + "]" * 11, "nested more than 10", id="nested"),
        pytest.param("a.json", "[" * 100_000, "nested more than 10", id="nested without end"),
        pytest.param("a.txt", "a\n" * 10_001, "more than 10,000 prompts", id="many"),
        pytest.param("a.txt", "a" * 20_000_001, "20 MB", id="large"),
    ],
)
def test_what_is_unclear_or_too_much_is_refused_with_its_place(read, name, content, cause):
    with pytest.raises(Refusal, match=cause):
        read(name, content)


@pytest.mark.parametrize("typed", ["4.5E+00", "45e-1", "４．５", '"4,5"'])
def test_a_fraction_is_read_however_a_spreadsheet_shows_it(read, typed):
    rows = read("prompts.csv", f"prompt,guidance\na fox,{typed}\n")
    assert [row.values for row in rows] == [{"prompt": "a fox", "guidance": 4.5}]


@pytest.mark.parametrize(("kind", "text"), [("txt", "a fox"), ("csv", "prompt\na fox"), ("json", '["a fox"]')])
def test_a_markdown_fence_is_no_prompt(read, kind, text):
    rows = read(f"prompts.{kind}", f"```{kind}\n{text}\n```\n")
    assert [row.values for row in rows] == [{"prompt": "a fox"}]
