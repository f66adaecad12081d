import pytest

from follmer.atomic import atomic_write


def write(path, content=b"new"):
    with atomic_write(path) as file:
        file.write(content)


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o600)
    link.symlink_to(real)
    write(link)
    assert link.is_symlink()
    assert real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o600


def test_an_error_names_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        write(tmp_path / "gone" / "model")
    assert caught.value.filename == str(tmp_path / "gone" / "model")


def test_a_long_name_in_another_script(tmp_path):
    write(path := tmp_path / ("表" * 80))
    assert list(tmp_path.iterdir()) == [path]
