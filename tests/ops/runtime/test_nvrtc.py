import multiprocessing

import pytest

from fastrnn.ops._runtime import nvrtc

pytest.importorskip("cuda.bindings")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "value.cuh").write_text("constexpr int BASE = 1;")
    path = tmp_path / "kernel.cu"
    path.write_text('#include "value.cuh"\nextern "C" __global__ void fill(int* out) { *out = BASE + MORE; }')
    return path


def build(source, more=1, architecture=90):
    return nvrtc.cubin(source, (("MORE", more),), architecture)


def cached(source):
    return list((source.parent / "cache").iterdir())


def test_a_second_call_does_not_compile(source, monkeypatch):
    first = build(source)
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert build(source) == first


def test_macros_architectures_and_headers_each_get_their_own_code(source):
    codes = [build(source), build(source, more=2), build(source, architecture=80)]
    source.with_name("value.cuh").write_text("constexpr int BASE = 7;")
    assert len({*codes, build(source)}) == len(cached(source)) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"\xa5"])
def test_a_damaged_file_is_replaced(source, damage):
    first = build(source)
    (path,) = cached(source)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert build(source) == first
    assert path.read_bytes() == whole


def test_an_unwritable_cache_warns_and_still_compiles(source, monkeypatch):
    expected = build(source)
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(source / "below a file"))
    with pytest.warns(UserWarning, match="set FASTRNN_CACHE_DIR"):
        assert build(source) == expected


def test_processes_that_start_together_share_one_file(source):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        codes = pool.map(build, [source] * 12, chunksize=1)
    assert set(codes) == {build(source)}
    assert len(cached(source)) == 1


def test_an_error_carries_the_compilers_message(source):
    with pytest.raises(RuntimeError, match=r'(?s)kernel\.cu did not compile.*"nonsense" is undefined'):
        build(source, more="nonsense")


def test_an_unknown_architecture_is_an_obstacle():
    assert nvrtc.obstacle(90) is None
    assert nvrtc.obstacle(990).endswith("is too old")
