"""Lets one thread at a time into the plugins' slow code: loading a library, or compiling.

Their libraries are not all thread-safe, and two threads that want the same kernel then compile it
once.
"""

import os
import threading

one_at_a_time = threading.RLock()
if hasattr(os, "register_at_fork"):  # A fork waits too, or its child would inherit held locks.
    os.register_at_fork(
        before=one_at_a_time.acquire,
        after_in_parent=one_at_a_time.release,
        after_in_child=one_at_a_time.release,
    )
