"""A store with an object store's limits, and a wrapper that lets a test step in before any operation."""

import errno
from contextlib import contextmanager
from types import SimpleNamespace

from parallel_core._storage import Entry


class MemoryStore:
    """Flat keys with no folders. An object appears whole when it is finished, and can't be changed or renamed."""

    def __init__(self):
        self.objects, self.locked = {}, set()

    @contextmanager
    def read(self, path):
        if path not in self.objects:
            raise FileNotFoundError(errno.ENOENT, "no such key")
        data = self.objects[path]

        def read_range(start, out):
            part = data[start : start + min(len(out), 1000)]  # A store may give less than was asked.
            out[: len(part)] = part
            return len(part)

        yield SimpleNamespace(size=len(data), read_range=read_range, prefetch=list)

    def write(self, path, size):
        assert path not in self.objects
        parts = []

        def finish(durable=True):
            self.objects[path] = b"".join(parts)

        return SimpleNamespace(
            append=lambda data: parts.append(bytes(data)), finish=finish, close=parts.clear
        )

    def list(self, folder):
        depth = len(folder.parts)
        inside = [key.parts[depth:] for key in list(self.objects) if key.parts[:depth] == folder.parts]
        return {parts[0]: Entry(len(parts) > 1) for parts in inside if parts}

    def exists(self, path, expected=False):
        return path in self.objects or bool(self.list(path))

    def delete(self, path):
        self.objects.pop(path, None)

    def delete_folder(self, folder):
        pass

    def abort_uploads(self, folder, unwanted):
        pass

    def publish(self, path, data, marker):
        if marker not in self.objects:
            raise FileNotFoundError(errno.ENOENT, "no such key")
        self.objects[path] = data  # The marker stays, as it would after a kill between two requests.

    def lock(self, folder, wait):
        if folder in self.locked:
            return None
        self.locked.add(folder)
        return lambda: self.locked.remove(folder)


class Watched:
    """Calls `before(operation, path)`, and `after` likewise. What `before` raises, the operation raises."""

    def __init__(self, store, before, after):
        self._store, self._before, self._after = store, before, after

    def _call(self, name, path, call):
        def watched(*arguments, **options):
            self._before(name, path)
            result = call(*arguments, **options)
            self._after(name, path)
            return result

        return watched

    def __getattr__(self, name):
        return lambda path, *rest, **options: self._call(name, path, getattr(self._store, name))(
            path, *rest, **options
        )

    def lock(self, folder, wait):
        """The jobs of a test share one process, and must not wait for each other."""
        return self._call("lock", folder, self._store.lock)(folder, wait=False)

    def write(self, path, size):
        writer, finished = self._call("write", path, self._store.write)(path, size), []

        def finish(durable=True):
            finished.append(writer.finish(durable=durable))

        def close():
            try:
                self._before("close", path)
            except OSError:
                pass
            except BaseException:
                if not finished:
                    finish()  # A process that is killed leaves what it has written.
                raise
            finally:
                writer.close()

        append = self._call("append", path, writer.append)
        return SimpleNamespace(append=append, finish=self._call("finish", path, finish), close=close)
