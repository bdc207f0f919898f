"""Finding the line of a setting among the user's files."""

import contextlib
import inspect
import sys
import types
from unittest import mock

import pytest

from fkat_doctor._evidence import user_code
from fkat_doctor._evidence.user_code import UserCode

PATTERNS = (r"^rare_setting = ",)


@pytest.fixture(autouse=True)
def room_beside_the_suite(monkeypatch):
    """The suite's own hundreds of modules count as the user's here."""
    monkeypatch.setattr(user_code, "_MOST_FILES", 10_000)


def load_module(path, text, monkeypatch):
    path.write_text(text)
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, path.stem, module)


def test_later_trials_go_through_neither_the_modules_nor_the_files_again(tmp_path, monkeypatch):
    load_module(tmp_path / "sweep_settings.py", "rare_setting = 1\n", monkeypatch)
    line = UserCode(None).setting(PATTERNS)
    assert line.file == str(tmp_path / "sweep_settings.py")

    later_trial = UserCode(None)
    with (
        mock.patch.object(user_code, "is_own") as is_own,
        mock.patch.object(user_code.linecache, "getlines") as getlines,
    ):
        assert later_trial.setting(PATTERNS) == line
    assert (is_own.call_count, getlines.call_count) == (0, 0)


def test_a_module_that_a_later_trial_imports_is_searched(tmp_path, monkeypatch):
    assert UserCode(None).setting(PATTERNS) is None
    load_module(tmp_path / "late_settings.py", "\nrare_setting = 1\n", monkeypatch)
    assert UserCode(None).setting(PATTERNS).line == 2


class AnotherModel:
    def rare_method(self):
        pass


class Base:
    def rare_method(self):
        pass


class Inherits(Base):
    pass


class Overrides(Base):
    @contextlib.contextmanager
    def rare_method(self):
        yield


@pytest.mark.parametrize(("model", "owner"), [(Inherits(), Base), (Overrides(), Overrides), (None, AnotherModel)])
def test_of_several_models_the_line_is_in_the_one_that_trains(model, owner):
    line = UserCode(model).setting([r"^ +def rare_method\("])
    source, first = inspect.getsourcelines(owner)
    assert line.file == __file__
    assert first <= line.line < first + len(source)
