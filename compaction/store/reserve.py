"""Room on a SQLite store's disk that is kept back, so that a full one can still be emptied."""

import os
import shutil
import sqlite3
from pathlib import Path

BYTES = 32 * 2**20


class Reserve:
    def __init__(self, store: Path) -> None:
        self._file = Path(f"{store}.reserve")
        self.release()  # A process that was killed left its own.

    def release(self) -> None:
        self._held = False
        self._file.unlink(missing_ok=True)

    def is_there(self, db: sqlite3.Connection) -> bool:
        """A store's file never shrinks, so the pages that deletions have freed count as well."""
        if self._held or self._take():
            return True
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        return bool(db.execute(query).fetchone()[0] > BYTES)

    def _take(self) -> bool:
        try:
            if shutil.disk_usage(self._file.parent).free > 2 * BYTES:
                with self._file.open("wb") as file:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), 0, BYTES)
                    else:  # macOS
                        file.write(bytes(BYTES))
                self._held = True
        except OSError:
            self.release()
        return self._held
