"""A mapping with a bounded number of keys."""

from collections import OrderedDict

MAX_KEY_COUNT = 20_000


class LruCache[V](OrderedDict[str, V]):
    def put(self, key: str, value: V) -> None:
        """Set `key`. Beyond `MAX_KEY_COUNT` keys, evict the one that was set least recently."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > MAX_KEY_COUNT:
            self.popitem(last=False)
