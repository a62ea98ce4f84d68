"""The name that `celery -A` takes."""

from poolq_worker.celery_app.app import app

__all__ = ["app"]
