"""An export's files are replaced at one instant, wherever the process is killed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxdiff import UserError
from jaxdiff.utils import swap

OLD = {"weights": "old", "code/sampler": "old", "phrases": "old", "marker": "old"}
NEW = {"weights": "new", "code/sampler": "new", "template": "new", "marker": "new"}
NAMES = ["weights", "code/sampler", "phrases", "template", "marker"]
MINE = {"notes.txt": "mine", "code/mine": "mine"}
# In folder N, a child is killed before its Nth file operation, until one gets to the end.
KILLS = f"""
import itertools, os, pathlib, shutil, signal, sys
from jaxdiff.utils import swap

def kill_at(number):
    seen = itertools.count()
    def hook(event, _):
        if event in ("open", "os.rename", "os.link", "os.symlink", "os.remove", "os.mkdir",
                     "os.rmdir") and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for number in itertools.count():
    folder = shutil.copytree("before", pathlib.Path(f"killed/{{number}}"))
    if not os.fork():
        kill_at(number)
        with swap.replacing(folder, {NAMES}) as new:
            for name, text in {NEW}.items():
                (new / name).parent.mkdir(exist_ok=True)
                (new / name).write_text(text)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def seen(folder):
    names = [name for name in [*NAMES, *MINE] if (folder / name).exists()]
    return {name: (folder / name).read_text() for name in names}


def assert_holds_only(folder, files):
    assert seen(folder) == files
    assert {str(path.relative_to(folder)) for path in folder.rglob("*")} == {"code", *files}
    assert not any(path.is_symlink() for path in folder.rglob("*"))


@pytest.mark.parametrize("old", [OLD, {}])
def test_a_kill_at_any_operation_leaves_all_old_files_or_all_new_ones(tmp_path, old):
    fill(tmp_path / "before", old | MINE)
    subprocess.run([sys.executable, "-c", KILLS], cwd=tmp_path, check=True)
    folders = sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name))
    states = list(map(seen, folders))
    turn = states.index(NEW | MINE)
    assert 20 < turn < len(states) - 5
    assert states == [old | MINE] * turn + [NEW | MINE] * (len(states) - turn)
    assert_holds_only(folders[-1], NEW | MINE)
    for number, (folder, state) in enumerate(zip(folders, states, strict=True)):
        if number % 2:
            swap.finish(folder, NAMES)
        else:
            with swap.replacing(folder, NAMES) as new:
                assert seen(folder) == state
                fill(new, NEW)
        assert_holds_only(folder, state if number % 2 else NEW | MINE)


@pytest.mark.parametrize("missing", ["symlink_to", "hardlink_to"])
def test_a_file_system_need_not_have_links(tmp_path, monkeypatch, missing):
    fill(tmp_path, OLD | MINE)
    monkeypatch.setattr(Path, missing, lambda *_, **__: os.stat(""))
    with swap.replacing(tmp_path, NAMES) as new:
        fill(new, NEW)
    assert_holds_only(tmp_path, NEW | MINE)


def test_a_second_writer_is_refused_and_a_failed_one_changes_nothing(tmp_path):
    def write_twice():
        with swap.replacing(tmp_path, NAMES) as new:
            fill(new, NEW)
            swap.finish(tmp_path, NAMES)

    fill(tmp_path, OLD)
    with pytest.raises(UserError, match="Another process is writing"):
        write_twice()
    assert_holds_only(tmp_path, OLD)
