import os

from infopt.support.cache import ResultCache
from infopt.support.hashing import content_key


def test_keys_keep_their_parts_apart():
    assert content_key(["ab", "c"]) != content_key(["a", "bc"])


def test_the_results_used_longest_ago_are_dropped(tmp_path):
    cache = ResultCache(tmp_path, limit=90)
    for age, key in enumerate("ab"):
        cache.remember(key, lambda: b"old result")
        os.utime(max((tmp_path / "results").iterdir(), key=os.path.getmtime), (age, age))
    cache = ResultCache(tmp_path, limit=90)
    assert cache.remember("a", lambda: b"new result") == b"old result"
    cache.remember("c", lambda: b"old result")
    assert [cache.remember(key, lambda: b"new") for key in "acb"] == [b"old result", b"old result", b"new"]


def test_a_job_keeps_its_own_results_past_the_limit(tmp_path):
    cache = ResultCache(tmp_path, limit=50)
    for key in "abc":
        cache.remember(key, lambda: b"old result")
    assert {ResultCache(tmp_path, limit=50).remember(key, lambda: b"new") for key in "abc"} == {b"old result"}


def test_a_result_outlives_a_cache_that_cannot_be_written(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert ResultCache(tmp_path / "file").remember("key", lambda: b"result") == b"result"
    assert "Cannot write to the cache" in caplog.text


def test_a_damaged_entry_is_made_again(tmp_path):
    ResultCache(tmp_path).remember("key", lambda: b"first")
    (entry,) = (tmp_path / "results").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert ResultCache(tmp_path).remember("key", lambda: b"second") == b"second"
