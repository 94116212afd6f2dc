"""A mapping of bounded size, which forgets what was used longest ago."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Several threads may use it. A value that is larger than `capacity` is not kept."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int = 1) -> None:
        with self._lock:
            if size > self.capacity or key in self._entries:
                return
            self._entries[key] = value, size
            self.size += size
            while self.size > self.capacity and self._entries:
                self.size -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries, self.size = OrderedDict(), 0
