import subprocess
import sys

LINGERING = """
import asyncio, ctypes, time
from muster.common.link.io_thread import ThreadedSocket

async def close():
    ThreadedSocket().close()  # which sets a timer of a second

asyncio.run(close())
time.sleep(0.1)
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(1_200_000), None)  # between the interpreter's end and the process's
"""


def test_the_thread_does_not_crash_a_process_that_is_exiting():
    assert subprocess.run([sys.executable, "-c", LINGERING], check=False).returncode == 0
