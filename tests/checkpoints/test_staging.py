"""The destination of `save` holds the old checkpoint or the new one, and keeps its place and permissions."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from transformers import AutoModelForCausalLM

import gemcut
from gemcut.checkpoints import staging
from gemcut.errors import CheckpointError

NAMES = ("config.json", "model.safetensors", "templates/tools.jinja")


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def write(folder, text):
    with staging.staged(folder, overwrite=True) as draft:
        (draft / "templates").mkdir()
        for name in (*NAMES, f"only-{text}"):
            (draft / name).write_text(text)


def holds(folder, text):
    return contents(folder) == {"templates": False} | dict.fromkeys((*NAMES, f"only-{text}"), text.encode())


@pytest.fixture
def model():
    return gemcut.quantize(tiny.model(), "int4")


@pytest.fixture(params=["folder", "mount point", "bind mount"])
def destination(request, tmp_path, monkeypatch):
    """With a checkpoint in it. No mount can be renamed, and `ismount` does not see a bind mount."""
    folder, rename = tmp_path / "home/model", Path.rename
    write(folder, "old")

    def refusing(path, target):
        if folder in (path, target):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(path, target)

    if request.param != "folder":
        monkeypatch.setattr(Path, "rename", refusing)
        monkeypatch.setattr(
            os.path, "ismount", lambda path: request.param == "mount point" and path == folder
        )
    return folder


def test_overwriting(tmp_path, model):
    folder = tiny.saved(tmp_path / "model")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        gemcut.save(model, folder)
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        gemcut.save(model, tmp_path, overwrite=True)
    with pytest.raises(CheckpointError, match="is a file"):
        gemcut.save(model, folder / "config.json", overwrite=True)
    assert contents(tmp_path) == before

    tiny.add_tokenizer(folder)
    model = gemcut.load(folder, "int4", device="cpu")
    gemcut.save(model, folder, overwrite=True)
    tiny.assert_same_weights(gemcut.load(folder, device="cpu"), model)
    assert list(tmp_path.iterdir()) == [folder] and (folder / "tokenizer.json").exists()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_failed_save_leaves_everything_as_it_was(tmp_path, model, monkeypatch, fault, moment):
    folder = tiny.saved(tmp_path / "model")
    before, rename = contents(tmp_path), Path.rename

    def failing(path, target):
        if path.suffix == {"writing": ".shard", "renaming": ".partial"}[moment]:
            raise fault
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(CheckpointError if isinstance(fault, OSError) else KeyboardInterrupt):
        gemcut.save(model, folder, overwrite=True)
    assert contents(tmp_path) == before


def test_the_destination_keeps_its_permissions(destination):
    destination.chmod(0o2750)
    (destination / "config.json").chmod(0o640)
    (destination / "model.safetensors").chmod(0o600)
    write(destination, "new")
    assert holds(destination, "new") and list(destination.parent.iterdir()) == [destination]
    modes = [(destination / name).stat().st_mode & 0o7777 for name in ("", *NAMES[:2], "only-new")]
    assert modes == [0o2750, 0o640, 0o600, 0o640]


def test_a_new_folder_follows_the_umask(tmp_path, model):
    before = os.umask(0o027)
    try:
        gemcut.save(model, tmp_path / "new")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "new").iterdir()} == {0o640}


def test_a_fresh_volume_counts_as_empty(tmp_path, model, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)
    gemcut.save(model, tmp_path)
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)
    assert (tmp_path / "lost+found").is_dir()


def test_a_name_of_nearly_the_most_bytes(tmp_path):
    folder = tmp_path / ("\u732b" * 84)
    write(folder, "old")
    write(folder, "new")
    assert holds(folder, "new") and list(tmp_path.iterdir()) == [folder]


def test_a_killed_save_is_not_settled_for_a_neighbour_with_a_like_name(tmp_path, monkeypatch):
    first, second = (tmp_path / ("x" * 220 + end) for end in "12")
    write(first, "first")
    write(second, "second")

    def killed(path, draft):
        path.rename(draft.with_suffix(".previous"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "_swap", killed)
        patch.setattr(staging, "_settle", lambda path, draft: None)
        write(first, "lost")
    write(second, "again")
    staging.check_destination(first, overwrite=True)
    assert holds(first, "first") and holds(second, "again")


def test_wherever_a_save_is_killed_the_next_finds_a_whole_checkpoint(destination, monkeypatch):
    class Killed(BaseException):
        pass

    rename, outcomes = Path.rename, set()
    for moment in itertools.count():
        renames = itertools.count()

        def dying(path, target, moment=moment, renames=renames):
            if next(renames) >= moment:
                raise Killed
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            patch.setattr(staging, "_settle", lambda *_: None)  # a dead process tidies nothing
            with suppress(Killed):
                write(destination, "new")
        assert any(".model." in name or ".gemcut." in name for name in contents(destination.parent))
        if (destination / "config.json").exists():
            assert len({(destination / name).read_text() for name in NAMES}) == 1

        staging.check_destination(destination, overwrite=True)
        outcomes |= {text for text in ("old", "new") if holds(destination, text)} or {"damaged"}
        assert list(destination.parent.iterdir()) == [destination]
        if next(renames) <= moment:
            break
        write(destination, "old")
    assert outcomes == {"old", "new"}


def test_a_save_that_is_running_is_no_leftover(destination):
    with staging.staged(destination, overwrite=True) as draft:
        (draft / "config.json").write_text("slow")
        write(destination, "quick")
    assert contents(destination) == {"config.json": b"slow"}


def test_the_source_is_not_deleted_with_the_destination(tmp_path):
    outer = tiny.saved(tmp_path / "outer")
    inner, linked = tiny.saved(outer / "original"), tmp_path / "linked"
    shutil.copytree(outer, linked, copy_function=os.symlink)
    before = contents(outer)
    for source in (inner, linked):
        stock = gemcut.quantize(AutoModelForCausalLM.from_pretrained(source), "int4")
        for model in (gemcut.load(source, "int4", device="cpu"), stock):
            with pytest.raises(CheckpointError, match="the model's source, which would be deleted"):
                gemcut.save(model, outer, overwrite=True)
    assert contents(outer) == before
