import threading
from concurrent.futures import ThreadPoolExecutor

from jaxvpc._numerics.cache import Cache


def test_the_value_that_was_used_longest_ago_goes_first():
    cache, made = Cache(2), []
    for key in "abacab":
        assert cache.get(key, lambda key=key: made.append(key) or key.upper()) == key.upper()
    assert made == list("abcb")


def test_each_owner_has_room_of_its_own():
    cache, owners = Cache(1), [frozenset([number]) for number in range(3)]
    for owner in owners:
        cache.get("key", lambda owner=owner: max(owner), owner=owner)
    assert [cache.get("key", lambda: None, owner=frozenset([number])) for number in range(4)] == [0, 1, 2, None]


def test_threads_that_race_get_one_value():
    cache, all_making = Cache(1), threading.Barrier(4)

    def make():
        all_making.wait(timeout=60)
        return object()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: cache.get("key", make), range(4)))) == 1
