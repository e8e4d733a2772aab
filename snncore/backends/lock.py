"""Lets one thread at a time load a backend or compile, since not every library is thread-safe."""

import os
import threading

one_at_a_time = threading.RLock()  # Held while loading a library or building a kernel.
compiling = threading.RLock()  # The cache's own lock, since a build may use another thread.
# A fork waits for both, or its child would inherit them held. The last registered is taken first.
for _lock in (compiling, one_at_a_time) if hasattr(os, "register_at_fork") else ():
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
