"""A reproducer replaces an untouched one of torchsan's, and nothing else."""

import pytest

from torchsan.repro.folder import deliver


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_its_own_files_are_replaced(tmp_path):
    deliver(tmp_path, "first\n", b"tensors")
    script, text = deliver(tmp_path, "second\n", b"")
    assert script.name == "repro.py"
    assert contents(tmp_path) == {"repro.py": text.encode()}
    assert text.endswith("\nsecond\n")


def edited(folder):
    script, text = deliver(folder, "first\n", b"")
    script.write_text(text + "print('mine')\n")


def other_tensors(folder):
    deliver(folder, "first\n", b"tensors")
    (folder / "repro.safetensors").write_bytes(b"mine")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda folder: (folder / "repro.py").write_text("mine"),
        lambda folder: (folder / "repro.safetensors").write_text("mine"),
        lambda folder: (folder / "repro.py").mkdir(),
        lambda folder: (folder / "repro.py").symlink_to(folder / "elsewhere.py"),
        edited,
        other_tensors,
    ],
    ids=["script", "tensors", "folder", "link", "edited", "other tensors"],
)
def test_what_is_the_users_stays(tmp_path, prepare):
    prepare(tmp_path)
    before = contents(tmp_path)
    _, text = deliver(tmp_path, "new\n", b"new")
    assert contents(tmp_path) == {
        **before,
        "repro-2.py": text.encode(),
        "repro-2.safetensors": b"new",
    }
