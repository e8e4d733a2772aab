import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from snncore import registry


class Thing:
    pass


def entry_count():
    registry._forget_dead()
    return len(registry._by_address)


def test_same_object_same_handle():
    thing, other = Thing(), Thing()
    assert registry.register(thing) == registry.register(thing, "a") != registry.register(other)
    assert registry.resolve(registry.register(thing)) is registry.resolve("a") is thing


def test_dead_objects_leave_nothing_and_their_handles_stay_dead():
    gc.collect()
    before = entry_count()
    handles = [registry.register(Thing(), ("key", i)) for i in range(100)]  # Addresses repeat.
    assert len(set(handles)) == 100
    assert entry_count() == before
    for name in (*handles, ("key", 0)):
        with pytest.raises(LookupError, match="no live object"):
            registry.resolve(name)


def test_key_names_the_first_live_object():
    first, second = Thing(), Thing()
    registry.register(first, "shared")
    registry.register(second, "shared")
    assert registry.resolve("shared") is first
    del first
    assert registry.resolve("shared") is second


def test_objects_without_weak_references_sit_in_a_bounded_lru():
    used, unused = registry.register(["used"]), registry.register(["unused"])
    for i in range(1000):
        registry.register([i])
        assert registry.resolve(used) == ["used"]
    with pytest.raises(LookupError):
        registry.resolve(unused)


def test_collection_while_the_lock_is_held():
    survivor = Thing()

    class Registers:
        def __del__(self):
            registry.register(survivor, "from a finaliser")

    class CollectingKey:
        def __hash__(self):
            cycle = Registers()
            cycle.self = cycle
            registry.register(cycle)
            del cycle
            gc.collect()
            return 0

    key = CollectingKey()
    registry.register(survivor, key)
    assert registry.resolve(key) is registry.resolve("from a finaliser") is survivor


def test_threads():
    shared = Thing()

    def work(_):
        for _ in range(300):
            own = Thing()
            assert registry.resolve(registry.register(own, "contended")) is own
        return registry.register(shared)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(8)))) == 1
