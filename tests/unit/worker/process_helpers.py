import psutil


def is_alive(worker):
    """Return whether the worker's client is open and its process is still running."""
    try:
        return not worker.closed and psutil.Process(worker.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
