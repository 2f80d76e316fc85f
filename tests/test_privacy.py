import getpass
import socket

import pytest

from gpunb import privacy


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
