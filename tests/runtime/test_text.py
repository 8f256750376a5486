"""Text files give back exactly the text that was saved, however short or long they are."""

import codecs
import gzip
import tracemalloc

import pytest

from gpcalc.runtime import text

TABLE = "2\n{comment}\nSi   0.00000000  -1.25000000   3.5e-01\nO    1.60000000   0.00000000   0.0\n"
WESTERN = ["", "Å", "#Å", "ÅÅÅÅ", "5 Å, 20 °C", "µ±²³", "§§ ###", "–“x”…", "\xa0", "coding: latin-1 é"]
OTHER = ["α-Fe₂O₃", "水分子", "Привет", "✅ 👍"]


@pytest.fixture
def reread(tmp_path):
    def read_back(content):
        (tmp_path / "file").write_bytes(content)
        whole = "".join(text.read_lines(tmp_path / "file"))
        assert text.read_start(tmp_path / "file", 10**8) == whole
        return whole

    return read_back


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("layout", ["{comment}\n", "{comment}\n" + TABLE, TABLE, TABLE * 200])
def test_short_files(reread, layout, encoding):
    """With its default arguments, charset-normalizer gets many of these wrong."""
    for comment in WESTERN if encoding == "cp1252" else WESTERN + OTHER:
        saved = layout.format(comment=comment)
        assert reread(saved.encode(encoding)) == saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_the_sample_may_end_anywhere(reread, monkeypatch, encoding):
    saved = TABLE.format(comment="Å 水 👍 Ċ").replace(" ", "\xa0") * 8
    mark = "\ufeff" if "16" in encoding else ""
    for size in range(200, 400):
        monkeypatch.setattr(text, "_SAMPLE_BYTES", size)
        assert reread((mark + saved).encode(encoding)) == saved


def test_letters_that_come_only_after_the_sample(reread):
    start = TABLE.format(comment="plain") * 20_000
    assert len(start) > text._SAMPLE_BYTES + 1000
    end = TABLE.format(comment="5 Å")
    assert reread((start + end).encode()) == start + end
    assert reread((start + end).encode("cp1252")) == start + end.replace("Å", "\N{REPLACEMENT CHARACTER}")


def test_a_byte_order_mark_before_text_that_is_not_utf_8(reread):
    saved = TABLE.format(comment="5 Å")
    assert reread(codecs.BOM_UTF8 + saved.encode("cp1252")) == saved


def test_any_bytes_and_none_can_be_opened(reread):
    """The format of a binary file is told from its start too."""
    assert len(reread(bytes(range(256)))) == 256
    assert reread(b"") == ""


def test_compressed_files_that_were_joined(reread):
    assert reread(gzip.compress(b"one\n") + gzip.compress(b"two\n")) == "one\ntwo\n"


def test_a_long_file_is_never_in_memory_at_once(tmp_path):
    line = "Å" + " 0.12345678" * 1000 + "\n"
    (tmp_path / "file").write_text(line * 3000, "utf-8")
    tracemalloc.start()
    try:
        assert sum(found == line for found in text.read_lines(tmp_path / "file")) == 3000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "file").stat().st_size / 3
