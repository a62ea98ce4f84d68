"""The Celery worker and its engine. Private: import `poolq` instead."""
