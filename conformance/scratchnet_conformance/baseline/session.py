"""One pytest run's use of a baseline: which entries it asks for, leaves unused or replaces."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.numpy

from scratchnet.plumbing.errors import InputError, require
from scratchnet.plumbing.files import require_writable

from . import store
from .owners import Test, owner_of, recorded_as
from .store import Entries, Entry

LOCK_PATIENCE = 60  # seconds; the lock is held only while the file is merged and written


class Baseline:
    """One entry for each check, under the name of its test and its place in that test."""

    def __init__(self, folder: Path, replaying: bool) -> None:
        self.folder, self.path, self.replaying = folder, folder / store.FILE_NAME, replaying
        self.entries: Entries = {}  # those stored if replaying, and otherwise the new ones
        self.added: Entries = {}
        self.finished: list[Test] = []  # tests whose new entries are all that they have
        self.test, self.checks_in_test, self.used = Test("", "", ""), 0, set[str]()
        self.keys: dict[str, dict[str, list[str]]] = {}
        if replaying:
            require(self.path.is_file(), f"no baseline at {self.path}; record one first")
            self.entries = self._read()
        else:
            require_writable(self.path)
            try:
                _ = self.path.exists() and self._read()
            except InputError as error:
                raise InputError(f"{error}. It stays as it is; move it away to record") from None

    def _read(self) -> Entries:
        """Also files the keys, by the name of their test and then by its file."""
        entries, self.keys = store.read(self.path), defaultdict(lambda: defaultdict(list))
        for key in entries:
            file, _, name = owner_of(key).partition("::")
            for own in {name, ""}:
                self.keys[own][file].append(key)
        return entries

    def _stored_keys(self, test: Test) -> list[str]:
        by_file = self.keys.get(test.name, {})
        return by_file.get(recorded_as(test, by_file, self.folder), [])

    def begin(self, test: Test) -> None:
        self.test, self.checks_in_test, self.used = test, 0, set()

    @contextmanager
    def meanwhile(self, fixture: Test) -> Iterator[None]:
        """Formats 1 and 2 have its entries under the test that it first ran for."""
        if self.replaying and not self._stored_keys(fixture):
            yield
            return
        before, self.test, self.checks_in_test = (self.test, self.checks_in_test), fixture, 0
        try:
            yield
        finally:
            self.test, self.checks_in_test = before

    def next_key(self) -> str:
        self.checks_in_test += 1
        owner = next(map(owner_of, self._stored_keys(self.test) * self.replaying), self.test)
        return f"{owner} #{self.checks_in_test}"

    def fetch(self, key: str) -> Entry:
        require(key in self.entries, f"{self.path} has no entry for {key}; record it")
        return self.entries[key]

    def unused(self, test: Test) -> list[str]:
        return [key for key in self._stored_keys(test) if key not in self.used]

    def hand_over(self) -> str:
        """The entries added since the last call, as text that can cross from an xdist worker."""
        content, self.added = safetensors.numpy.save(store.flat(self.added)), {}
        return base64.b64encode(content).decode()

    def take_over(self, text: str) -> None:
        self.entries |= store.grouped(safetensors.numpy.load(base64.b64decode(text)))

    def left_alone(self) -> str:
        return f"Nothing was recorded, because the run did not pass; {self.path} is unchanged."

    def _superseded(self, test: Test, old: Entries) -> list[str]:
        """Under another path they may be another test's, unless they ask the same."""

        def asks_the_same(key: str) -> bool:
            new = self.entries.get(f"{test} #{key.rpartition('#')[2]}")
            return bool(new and store.index_of(new)["asked"] == store.index_of(old[key])["asked"])

        keys = self._stored_keys(test)
        return keys if any(owner_of(k) == str(test) or asks_the_same(k) for k in keys) else []

    def save(self) -> str:
        """Entries of tests that did not run to their end are kept, so that none is lost."""
        import filelock  # a replay does without it

        require(self.entries or self.path.exists(), "no check ran, so there is nothing to record")
        lock = filelock.SoftFileLock(self.folder / f".{store.FILE_NAME}.lock", LOCK_PATIENCE)
        try:
            with lock:
                old = self._read() if self.path.exists() else {}
                gone = {key for test in self.finished for key in self._superseded(test, old)}
                kept = {key: entry for key, entry in old.items() if key not in gone}
                size = store.write(self.path, kept | self.entries)
        except filelock.Timeout:
            text = f"{lock.lock_file} is held by another recording; if there is none, delete it"
            raise InputError(text) from None
        return f"Recorded {len(self.entries)} checks in {self.path} ({size / 1e6:.2f} MB)."
