import getpass
import json
import socket

import pandas as pd
import pytest

import gpunb
from gpunb import privacy
from gpunb.app.running.plan.parameters import declared_by
from gpunb.app.sharing import anonymise, save_notebook
from gpunb.inputs.notebooks import code_of, read_notebook


@pytest.fixture(autouse=True)
def identity(monkeypatch):
    monkeypatch.setenv("HOME", "/home/jdoe")
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7.example.org")
    privacy._rules.cache_clear()
    yield
    privacy._rules.cache_clear()


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("File '/home/jdoe/x.py'", "File '~/x.py'"),
        ("\x1b[32m/home/jdoe/x.py:3\x1b[39m", "\x1b[32m~/x.py:3\x1b[39m"),
        ("\x1b[38;5;241mjdoe", "\x1b[38;5;241m<user>"),
        ("/scratch/jdoe/x and /tmp/pytest-of-jdoe", "/scratch/<user>/x and /tmp/pytest-of-<user>"),
        ("jdoe@lab-7.example.org, lab-7", "<user>@<host>, <host>"),
        ("/home/jdoe2/x, lab-70, xjdoe", "/home/jdoe2/x, lab-70, xjdoe"),
    ],
)
def test_scrub(text, clean):
    assert privacy.scrub({"key": [text, 1]}, words=True) == {"key": [clean, 1]}


def test_data_and_code_keep_their_words():
    text = "jdoe = ['/home/jdoe/x', '/mnt/jdoe/x', 'jdoe@lab-7']"
    assert privacy.scrub(text) == "jdoe = ['~/x', '/mnt/<user>/x', '<user>@<host>']"


def test_a_common_name_is_an_ordinary_word(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "root")
    assert privacy.scrub("square root", words=True) == "square root"


@pytest.fixture
def rented(monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(socket, "gethostname", lambda: "h100")


@pytest.mark.parametrize(
    "code",
    [
        "h100 = learn_gpu()\nprint(h100.name, f'{h100}', cards['h100'])",
        "y = x@h100 + n//h100 + max@w + a /max/ b + total /root + (a + b)/root",
        "%%time\ny = total /root\n!true",
        "%time h100 = (a + b)/root",
        "@h100\ndef f(): return f'{total /root}', 'min/max/mean', 'profiles/h100/a.json'",
        "__global__ void f(float h100) { y = (a + b)/root; }",
    ],
)
def test_code_keeps_its_meaning(rented, code):
    assert privacy.scrub_code(code) == code


def test_paths_and_addresses_in_code_are_cleaned(rented):
    code = "y = total /root  # {0}/a\nf('{0}/b', '/mnt/{1}/c')\n!ssh {1}@{2} ls {0}"
    cleaned = privacy.scrub_code(code.format("/root", "max", "h100"))
    assert cleaned == code.format("~", "<user>", "<host>")


def test_a_name_with_a_hyphen_leaves_only_the_comments_of_code():
    code = "n = lab-7 + len('lab-7')  # on "
    assert privacy.scrub_code(code + "lab-7") == code + "<host>"


def test_a_record_keeps_data_and_code_that_look_like_the_host(rented):
    def h100():
        return "h100"

    run = gpunb.start_run("h100", device="cpu", parameters={"card": "h100"}, subject=h100)
    run.add("h100", pd.DataFrame({"h100": ["h100", "min/max/mean"]}), card="h100")
    assert "<" not in json.dumps(run.finish().record | {"device": None})


def test_a_cleaned_notebook_runs_again_as_it_was_written(rented, write_notebook):
    sources = ["h100 = '/root'", "open('/root/a', '/mnt/max/b').split('~')"]
    notebook = read_notebook(path := write_notebook(*sources))
    error = {"output_type": "error", "evalue": "h100 of max", "traceback": ["h100 = '/root'"]}
    notebook["cells"][0]["outputs"] = [error]
    anonymise(notebook)
    assert code_of(notebook) == ["h100 = '~'", "open('~/a', '/mnt/<user>/b').split('~')"]
    assert (error["evalue"], error["traceback"]) == ("h100 of <user>", ["h100 = '~'"])
    save_notebook(notebook, path)
    assert code_of(declared_by(path).content) == sources
