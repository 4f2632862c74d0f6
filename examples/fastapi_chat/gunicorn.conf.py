"""Gunicorn reads this file by itself, from the directory that it starts in."""

from uvicorn_worker import UvicornWorker


class Worker(UvicornWorker):
    """Streams never end by themselves. Cut them while there is still time to close the store."""

    def init_process(self):
        self.config.timeout_graceful_shutdown = self.cfg.graceful_timeout // 2
        super().init_process()


worker_class = Worker
graceful_timeout = 10
